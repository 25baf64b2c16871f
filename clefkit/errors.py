"""The errors that a user can fix. The command line prints them without a traceback."""

import re
from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any

_REFUSED = (401, 403)

_FLAG = re.compile(r"(?<![\w-])--[a-z][a-z-]*")
_SAME_IN_PYTHON = """
    column concept-table data devices edition encoding ensemble extra-train fix force gold heat-maps
    ids manual-gold maps members name out post recipe refit runs seeds skip-bad-images split
    submission-id suspects task time torch track
"""
ARGUMENT_OF_FLAG = {
    **{f"--{flag}": f"{flag.replace('-', '_')}=" for flag in _SAME_IN_PYTHON.split()},
    **{f"--{flag}": f"{flag}s=" for flag in ("captioner", "concept", "metric", "score", "tagger")},
    "--download": "download=True",
    "--no-heat-maps": "heat_maps=False",
    "--no-trial": "trial=False",
    "--set": "overrides=",
}


class ClefkitError(Exception):
    """A fault in the user's files, models or plugins. The message names the cause and remedy.

    Raise it from a plugin for anything that the user can fix. The command line prints it without a
    traceback. A call of `sys.exit()` in a plugin fails the run.
    """

    def __init__(self, *args: object) -> None:
        super().__init__(*args)
        # Only a traceback shows a note, so the command line's users never see it.
        if args and (note := flags_in_python(str(args[0]))):
            self.add_note(note)


class UsageError(ClefkitError):
    """A request that makes no sense as typed: an unknown name, option or combination."""


class PluginError(ClefkitError):
    """A method of a plugin gave something other than its contract asks for."""


class MissingRowsError(ClefkitError):
    """A file of predictions or embeddings has no row for some of the images."""


class UnavailableError(ClefkitError):
    """A model, licence or file that is needed is not available on this machine."""


def flags_in_python(message: str) -> str:
    """Return a sentence with the Python argument for each flag of a message, if it has any."""
    flags = dict.fromkeys(flag for flag in _FLAG.findall(message) if flag in ARGUMENT_OF_FLAG)
    pairs = ", ".join(f"{flag} is `{ARGUMENT_OF_FLAG[flag]}`" for flag in flags)
    return f"In Python, in the call or its Recipe, {pairs}." if flags else ""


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
