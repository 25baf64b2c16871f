"""Decides, by who stated an option, whether the code or server that it names may be used.

| Stated by                | Code or a server that it names        |
|--------------------------|---------------------------------------|
| The user                 | Is used, and is trusted from then on. |
| A run, or a run's recipe | Is used if it is trusted.             |
| A data folder's settings | Is refused.                           |

A plugin carries the origins of the options that the user did not state. They are consulted where
a file is executed or a server addressed, so no list of such options is needed.
"""

import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel

from clefkit.api import Plugin
from clefkit.errors import ClefkitError
from clefkit.loader.classes import Subject, from_file, from_run, is_trusted, trust
from clefkit.loader.source import Source, read_source
from clefkit.loader.spec import split_file_name

M = TypeVar("M", bound=BaseModel)

_ORIGINS = "_origins"


class UntrustedError(ClefkitError):
    """A run names code or a server that `clefkit run trust` has not allowed."""


@dataclass(frozen=True, kw_only=True)
class Origin:
    """Options that the user did not state, and where they came from."""

    path: Path
    """A run's folder, or a file such as a data folder's settings."""
    options: Mapping[str, Any]
    is_run: bool = False
    copies: Mapping[str, str] = field(default_factory=dict)
    """For each `FILE.py:CLASS` in the options, the SPEC of the run's copy."""
    imported: str = ""
    """When the run was imported, if it was."""

    def states(self, value: Any) -> bool:
        """Say whether this value is part of one of the options."""
        # A sum of metrics escapes some characters of a file's name, as in `a\+b.py`.
        texts = [text.replace("\\", "") for text in texts_in(self.options)]
        return any(part.replace("\\", "") in text for part in texts_in(value) for text in texts)

    def server(self, url: str) -> str:
        """Return the subject of trust for a server. Each import needs a trust of its own."""
        return f"{url} {self.imported}".rstrip()


def origins_of(model: BaseModel) -> Sequence[Origin]:
    """Return the origins of a plugin's or a recipe's options."""
    return tuple(vars(model).get(_ORIGINS, ()))


def with_origins(model: M, origins: Iterable[Origin]) -> M:
    """Attach origins as `cached_property` would: copies keep them, and keys and `==` skip them."""
    vars(model)[_ORIGINS] = tuple(origins)
    return model


def winning_origins(layers: Sequence[tuple[Mapping[str, Any], Origin | None]]) -> list[Origin]:
    """Narrow each layer's origin to its options that no later layer replaces."""
    origins = []
    for at, (options, origin) in enumerate(layers):
        replaced = {key for later, _ in layers[at + 1 :] for key in later}
        if origin:
            own = {k: v for k, v in options.items() if k not in replaced and origin.states(v)}
            origins.append(replace(origin, options=own))
    return origins


def texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.items() if isinstance(value, Mapping) else value:
            yield from texts_in(item)


def require_allowed(subject: Subject, what: str, origin: Origin | None) -> None:
    """Apply the table above. `origin` is None for the user, and `what` describes the subject."""
    if origin is None:
        with suppress(ClefkitError):  # This command needs no record. `run trust` reports the cause.
            trust(subject)
    elif not origin.is_run:
        raise ClefkitError(
            f"{origin.path} names {what}. A data folder's settings can name no code and no "
            "server. If you trust it, give that option yourself, with --set."
        )
    elif not is_trusted(subject):
        raise UntrustedError(
            f"The run '{origin.path.name}' uses {what}, which you have not trusted here. If you "
            f"do trust it, say so with: clefkit run trust {shlex.quote(str(origin.path))}"
        )


def load_class(name: str, kind: str, origins: Sequence[Origin]) -> type[Plugin]:
    """Import `FILE.py:CLASS` if its origin allows that.

    A run gets its own copy, unless the file is still the same.
    """
    file, _ = split_file_name(name)
    # By the file's own name, as a plugin may have changed its path.
    origin = _origin_of(Path(file).name, origins)
    if origin is None:
        cls = from_file(name, kind)
        if source := source_in(name, None):
            require_allowed(source, name, None)
        return cls
    if copy := origin.copies.get(name):
        name = f"{file}:{split_file_name(copy)[1]}"
    source = source_in(name, origin)
    if copy and not (source and source.stored == copy):
        return from_run(origin.path, copy)
    if source is None:
        raise ClefkitError(f"{origin.path} names the Python file {file}, which cannot be read.")
    require_allowed(source, f"the Python code in {Path(file).expanduser().resolve()}", origin)
    return from_file(name, kind)


def require_pickles(stated: Any, path: Path, origins: Sequence[Origin]) -> None:
    """Refuse a file with pickles unless its origin allows it. `stated` is the path as written."""
    path = path.expanduser().resolve()
    require_allowed(path, f"the pickled code in {path}", _origin_of(stated, origins))


def source_in(name: str, origin: Origin | None) -> Source | None:
    """Read `FILE.py:CLASS` without running it. Return None if it cannot be read."""
    file, class_name = split_file_name(name)
    with suppress(OSError, ValueError, TypeError, RuntimeError):
        if (path := Path(file).expanduser().resolve()).is_file():
            if origin and path.is_relative_to(origin.path):
                return read_source(path, class_name, alone=True).with_listed_data()
            return read_source(path, class_name)
    return None


def _origin_of(value: Any, origins: Sequence[Origin]) -> Origin | None:
    return next((origin for origin in origins if origin.states(value)), None)
