"""The limits on the counts, sizes and depths that users give. An option has its own in its field.

Each is far above real use. It is there so that a slip is refused before it fills the memory.
The docstring of each constant is its row in the manual's table of limits.
"""

import json
import re
import tomllib
from collections.abc import Callable, Mapping
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

from clefkit.errors import UsageError


class Limit(NamedTuple):
    subject: str
    least: int
    most: int

    def check(self, value: object) -> None:
        """Raise `UsageError` unless the value is a whole number within the limit."""
        if not (isinstance(value, Integral) and self.least <= int(value) <= self.most):
            raise UsageError(
                f"The {self.subject} must be a whole number from {self.least:,} to {self.most:,}."
            )


SEEDS = Limit("number of seeds", 1, 1_000)
"""`--seeds`."""
MEMBERS = Limit("number of members, with all their seeds or folds,", 1, 1_000)
"""The members of a run, with all their seeds or folds."""
POST_PROCESSORS = Limit("number of post-processors", 0, 100)
"""The post-processors of a run."""
SWEEP_RUNS = Limit("number of runs in a sweep, which is its points times its seeds,", 1, 10_000)
"""The runs of a sweep: its points times its seeds."""
DEVICES = Limit("number of devices", 1, 64)
"""`--devices`."""
RESAMPLINGS = Limit("number of resamples", 99, 1_000_000)
"""`--resamples`."""
RESAMPLING_SEED = Limit("seed of the resampling", 0, 2**64 - 1)
"""`--seed` of the resampling."""
SHOWN_NEIGHBOURS = Limit("number of neighbours", 0, 1_000)
"""`--neighbours` of `explain`."""
OPTIONS = Limit("number of options or settings given together", 0, 1_000)
"""The options of one plugin, or the settings from one source."""
TERMS = Limit("number of metrics or backbones joined by +", 1, 100)
"""The metrics or backbones joined by `+`."""

RUN_DEPTH = 50
"""The runs of a chain in which each uses the next as `@RUN`."""
VALUE_DEPTH = 20
"""The nesting of an option's value."""
VALUE_LENGTH = 1_000_000
"""The characters or items in an option's value."""
# A manifest must have room for `VALUE_DEPTH`, below three levels for each of `RUN_DEPTH`.
FILE_DEPTH = 200
"""The nesting in a recipe, `clefkit.toml`, or a JSON record of a run, sweep or export."""
TOML_MIB = 4
"""The size of a recipe or `clefkit.toml`, in MiB."""
JSON_MIB = 256
"""The size of a manifest, or of another JSON record of a run or sweep, in MiB."""

_CONTAINERS = (Mapping, list, tuple, set, frozenset)
# An open string counts to its end, so that the search takes linear time in any text.
_TOML_TEXT = re.compile(
    r'''"""(?:\\.|[^\\])*?(?:"{3,5}|\\?\Z)|"(?:\\.|[^"\\\n])*"?|#[^\n]*'''
    r"""|'''.*?(?:'{3,5}|\Z)|'[^'\n]*'?""",
    re.DOTALL,
)


def check_value(key: str, value: object) -> None:
    """Raise `ValueError`, as a validator does, if an option's value is too long or too deep."""
    if isinstance(value, (str, *_CONTAINERS)) and len(value) > VALUE_LENGTH:
        raise ValueError(f"{key} is longer than the limit of {VALUE_LENGTH:,} characters or items")
    if is_deeper(value, VALUE_DEPTH):
        raise ValueError(f"{key} is nested deeper than the limit of {VALUE_DEPTH} levels")


def is_deeper(value: object, levels: int) -> bool:
    """Say whether lists and tables are nested more than this deep. It uses no recursion."""
    level = [value] if isinstance(value, _CONTAINERS) else []
    for _ in range(levels):
        if not level:
            break
        items = (part.values() if isinstance(part, Mapping) else part for part in level)
        inner = {id(item): item for some in items for item in some if isinstance(item, _CONTAINERS)}
        level = list(inner.values())
    return bool(level)


def parse_json(text: str | bytes) -> Any:
    """Parse JSON. Raise `ValueError` if it is malformed or too deep."""
    return _parsed(json.loads, text)


def read_json(path: Path) -> Any:
    """Read a JSON file. Raise `ValueError` if it is malformed, too large or too deep."""
    return parse_json(_content(path, JSON_MIB))


def read_toml_file(path: Path) -> dict[str, Any]:
    """Read a TOML file. Raise `ValueError` if it is malformed, too large or too deep."""
    text = _content(path, TOML_MIB).decode("utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
    # For a dotted key, tomllib takes memory that grows with the square of its length.
    pieces = re.split(r"[=,\n]", _TOML_TEXT.sub("", text))
    if any(piece.count(".") > FILE_DEPTH for piece in pieces):
        raise _too_deep()
    content: dict[str, Any] = _parsed(tomllib.loads, text)
    return content


def _content(path: Path, mebibytes: int) -> bytes:
    # In parts, as a pipe has no size to ask for.
    parts: list[bytes] = []
    with path.open("rb") as file:
        while part := file.read(2**20):
            if len(parts) == mebibytes:
                raise ValueError(f"it is larger than the limit of {mebibytes} MiB")
            parts.append(part)
    return b"".join(parts)


def _parsed(parse: Callable[[Any], Any], text: str | bytes) -> Any:
    try:
        value = parse(text)
    except RecursionError:
        raise _too_deep() from None
    if is_deeper(value, FILE_DEPTH):
        raise _too_deep()
    return value


def _too_deep() -> ValueError:
    return ValueError(f"it is nested deeper than the limit of {FILE_DEPTH} levels")
