"""Captioners that send the images to a server."""

import re
from collections.abc import Sequence
from ipaddress import ip_address
from pathlib import Path
from typing import Annotated, Any, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, ConfigDict, model_validator

from clefkit.api.context import Context
from clefkit.api.plugin import Affects
from clefkit.api.records import ImageFile
from clefkit.api.systems import Captioner

# Narrower than a URL's grammar, so that every parser finds the same host in it.
_PLAIN_URL = re.compile(r"https?://(\[[0-9a-fA-F:]+\]|\w[\w.-]*)(:\d{1,5})?(/[\w.~%:+/-]*)?", re.A)
_EXAMPLE = "url=http://localhost:8000/v1"


class RemoteCaptioner(Captioner):
    """A captioner that sends images to `url`, a server that the user named or trusted.

    Keep replies in `Context.durable_folder`, and give their cost to `Context.record_usage`.
    """

    model_config = ConfigDict(hide_input_in_errors=True)  # A refused url may hold a key.

    url: Annotated[str, AfterValidator(lambda url: url.rstrip("/")), Affects.PREDICTION]
    """The address of the server that gets the images, such as http://localhost:8000/v1."""

    @model_validator(mode="before")
    @classmethod
    def _require_url(cls, options: Any) -> Any:
        is_missing = isinstance(options, dict) and "url" not in options
        if is_missing and cls.model_fields["url"].is_required():
            raise ValueError(
                f"url has no default, as the images are sent there. Give one: --set {_EXAMPLE}"
            )
        return options

    # Not a field's validator, whose message would repeat the value.
    @model_validator(mode="after")
    def _check_url(self) -> Self:
        if re.search("[@?#]", self.url):
            raise ValueError(
                "url is stored with the run, so it cannot hold a user, a password or a query. "
                "Give a key in the environment"
            )
        if not _PLAIN_URL.fullmatch(self.url):
            raise ValueError(f"url must be an http or https address, as in {_EXAMPLE}")
        _ = urlsplit(self.url).port  # Raises ValueError for an impossible port or IPv6 address.
        return self

    @property
    def is_local(self) -> bool:
        """Whether `url` is this machine's own address."""
        host = urlsplit(self.url).hostname or ""
        try:
            return ip_address(host).is_loopback or ip_address(host).is_unspecified
        except ValueError:
            return host == "localhost"

    def has_replies(self, images: Sequence[ImageFile], folder: Path, context: Context) -> bool:
        """Say whether `caption` would send nothing, as it has stored all the replies it needs.

        Such images need no trust in `url`. Define this only if no other method uses the server.
        """
        return False

    def requests_per_image(self) -> int:
        """Return the most requests that one image takes, without retries, for `--dry-run`."""
        return 1
