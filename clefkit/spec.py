"""SPECs: a plugin and its options, typed as `name` or `name:key=value,key=value`."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from clefkit.errors import UsageError

_BEFORE_NEXT_OPTION = re.compile(r",(?=\s*[A-Za-z_][\w-]*=)")


@dataclass(frozen=True)
class Spec:
    name: str
    options: dict[str, Any] = field(default_factory=dict)


def parse_spec(text: str) -> Spec:
    """Parse a SPEC. Only a comma before `key=` separates options, so lists need no quoting."""
    name, _, rest = text.strip().partition(":")
    if not name:
        raise UsageError(f"'{text}' names no plugin. Write NAME or NAME:key=value,key=value.")
    return Spec(name, parse_assignments(_BEFORE_NEXT_OPTION.split(rest) if rest else []))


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
