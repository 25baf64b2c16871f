"""The errors that a user can fix. The command line prints them without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any

_REFUSED = (401, 403)


class ClefkitError(Exception):
    """A fault in the user's files, models or plugins. The message names the cause and remedy."""


class UsageError(ClefkitError):
    """A request that makes no sense as typed: an unknown name, option or combination."""


class PluginError(ClefkitError):
    """A method of a plugin gave something other than its contract asks for."""


class MissingRowsError(ClefkitError):
    """A file of predictions or embeddings has no row for some of the images."""


class UnavailableError(ClefkitError):
    """A model, licence or file that is needed is not available on this machine."""


def brief_cause(error: BaseException) -> str:
    """Shorten another library's error to a phrase that fits inside a message."""
    if (response := _response_behind(error)) is not None:
        return f"the hub answered {response.status_code}"
    return " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__


def access_advice(error: BaseException) -> str | None:
    """Say how to get access to a model, if the error comes from the hub's refusal to give it."""
    response = _response_behind(error)
    if response is None or response.status_code not in _REFUSED:
        return None
    page, found, _ = str(response.url).partition("/resolve/")
    steps = (
        f"accept its licence {f'at {page}' if found else 'on its page on the hub'}, then run "
        "`hf auth login` or set HF_TOKEN, with a token of that account which may read gated models."
    )
    if response.headers.get("X-Error-Code") == "GatedRepo":
        return f"It is gated: {steps}"
    # The hub answers 401 for a model that does not exist too, and for a token that has expired.
    return f"Check its name. If it is gated or private, {steps}"


def _response_behind(error: BaseException) -> Any:
    """Return the HTTP response that led to an error. Libraries wrap it in errors of their own."""
    cause: BaseException | None = error
    is_stated_cause = True
    while cause:
        response = getattr(cause, "response", None)
        status = getattr(response, "status_code", None)
        # open_clip states no cause. Another status may be that of an optional file.
        if status and (is_stated_cause or status in _REFUSED):
            return response
        is_stated_cause &= cause.__cause__ is not None
        cause = cause.__cause__ or (None if cause.__suppress_context__ else cause.__context__)
    return None


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that suggests the closest choice, or else lists them."""
    known = sorted(set(choices))
    if close := get_close_matches(word, known, n=1):
        return f"Did you mean '{close[0]}'?"
    return f"Choose from: {', '.join(known)}." if known else "There is none to choose from."
