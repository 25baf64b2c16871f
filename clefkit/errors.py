"""The errors that a user can fix. The command line prints them without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class ClefkitError(Exception):
    """A fault in the user's files, models or plugins. The message names the cause and remedy."""


class UsageError(ClefkitError):
    """A request that makes no sense as typed: an unknown name, option or combination."""


class MissingRowsError(ClefkitError):
    """A file of predictions or embeddings has no row for some of the images."""


class UnavailableError(ClefkitError):
    """A model, licence or file that is needed is not available on this machine."""


def brief_cause(error: BaseException) -> str:
    """Shorten another library's error to a phrase that fits inside a message."""
    # The hub's client reports an HTTP error as a lost connection. The status is in `__cause__`.
    cause: BaseException | None = error
    while cause:
        if status := getattr(getattr(cause, "response", None), "status_code", None):
            return f"the hub answered {status}"
        cause = cause.__cause__
    return " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that suggests the closest choice, or else lists them."""
    known = sorted(set(choices))
    if close := get_close_matches(word, known, n=1):
        return f"Did you mean '{close[0]}'?"
    return f"Choose from: {', '.join(known)}." if known else "There is none to choose from."
