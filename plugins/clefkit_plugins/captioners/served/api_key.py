"""A server's key. Its variable is named after the host, so no url can get another host's key."""

import os
import re
from urllib.parse import urlsplit

from clefkit.api import UsageError

_HIDDEN = "[key]"
_SHORTEST_SECRET = 8


class ApiKey:
    def __init__(self, url: str) -> None:
        # As in Terraform's TF_TOKEN_*, a hyphen is doubled, so that a-b.com cannot pass as a.b.com.
        host = (urlsplit(url).hostname or "").upper().replace("-", "__")
        self.variable = f"CLEFKIT_KEY_{re.sub('[.:]', '_', host)}"
        self.value = os.environ.get(self.variable, "").strip()
        if not re.fullmatch("[!-~]*", self.value):  # The HTTP library's error would print it.
            raise UsageError(f"{self.variable} holds a space or a character that no key has.")

    def hidden_in_error(self, text: str) -> str:
        """Also hide the key's start and end, which servers quote around a row of stars."""
        if not self.value:
            return text
        if len(self.value) < _SHORTEST_SECRET:  # It may be part of other words, which must stay.
            return re.sub(rf"(?<!\w){re.escape(self.value)}(?!\w)", _HIDDEN, text)
        start, end = re.escape(self.value[:_SHORTEST_SECRET]), re.escape(self.value[-4:])
        return re.sub(rf"{start}\S*|(?<=[*.…]){end}", _HIDDEN, text)

    def hidden_in_reply(self, text: str) -> str:
        """A placeholder such as `none` or `x` is left alone, as captions hold such words."""
        return text.replace(self.value, _HIDDEN) if len(self.value) >= _SHORTEST_SECRET else text
