"""SPECs: a plugin and its options, as in `name:key=value,key=value` or `./mine.py:Mine:k=v`."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from clefkit.api import Plugin
from clefkit.errors import UsageError

_BEFORE_NEXT_OPTION = re.compile(r",(?=\s*[A-Za-z_][\w-]*=)")
_FILE_NAME = re.compile(r"(?P<file>(?:[A-Za-z]:)?[^:]*\.py)(?::(?P<cls>\w+))?(?=:|$)")


@dataclass(frozen=True)
class Spec:
    name: str
    options: dict[str, Any] = field(default_factory=dict)
    cls: type[Plugin] | None = None
    """The class, if an instance was given."""


def parse_spec(text: str | Plugin) -> Spec:
    """Parse a SPEC. Only a comma before `key=` separates options, so lists need no quoting.

    An instance stands for its class, and the options that it was made with.
    """
    if isinstance(text, Plugin):
        stated = {key: value for key, value in text if key in text.model_fields_set}
        return Spec(getattr(text, "name", type(text).__name__), stated, type(text))
    if not isinstance(text, str):
        raise UsageError(f"{text!r} is neither a SPEC nor an instance of a plugin, as in Mine().")
    name, _, rest = text.strip().partition(":")
    if file := _FILE_NAME.match(text.strip()):
        name, rest = file[0], text.strip()[file.end() + 1 :]
    if not name:
        raise UsageError(f"'{text}' names no plugin. Write NAME or NAME:key=value,key=value.")
    return Spec(name, parse_assignments(_BEFORE_NEXT_OPTION.split(rest) if rest else []))


def split_file_name(name: str) -> tuple[str, str]:
    """Return the two parts of `FILE.py:CLASS`. Both are empty for an installed plugin's name."""
    found = _FILE_NAME.match(name)
    return (found["file"], found["cls"] or "") if found else ("", "")


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for assignment in assignments:
        key, equals, value = (part.strip() for part in assignment.partition("="))
        if not key or not equals:
            raise UsageError(f"'{assignment}' is not an option. Write it as key=value.")
        if key in options:
            raise UsageError(f"The option '{key}' is given twice.")
        options[key] = value
    return options


def format_value(value: Any) -> str:
    """Write an option's value as a user would type it."""
    if isinstance(value, bool) or value is None:
        return str(value).lower()
    if isinstance(value, list | tuple):
        return ",".join(map(format_value, value)) or "none"
    return str(value)
