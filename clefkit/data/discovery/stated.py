"""The tables and image folders that the user states under `[files]`. They override all others."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeAlias

from pydantic import BeforeValidator

from clefkit.data.discovery.directory import Directory
from clefkit.data.discovery.listing import Listing
from clefkit.data.discovery.table_file import Kind, TableFile, task_of
from clefkit.errors import ClefkitError, did_you_mean

_LABELS = ("concepts", "manual_concepts", "captions")
_KEYS = (
    *(prefix + kind for prefix in ("", "train_", "valid_") for kind in (*_LABELS, "images")),
    *("test_images", "test_ids", "concept_names", "attribution"),
)


class AmbiguityError(ClefkitError):
    """Several files could be the same part of the data, so the user must state one as `key`."""

    def __init__(self, conflict: str, key: str) -> None:
        super().__init__(
            f"{conflict} Move the wrong one out of the data folder, or name the right one in "
            f'clefkit.toml, under [files] as {key} = "PATH".'
        )


def _as_lists(table: Any) -> Any:
    if not isinstance(table, Mapping):
        return table
    for key in table:
        if key not in _KEYS:
            raise ValueError(f"it has no key '{key}'. {did_you_mean(key, _KEYS).rstrip('.')}")
    return {key: one if isinstance(one, list | tuple) else [one] for key, one in table.items()}


Files: TypeAlias = Annotated[dict[str, list[Path]], BeforeValidator(_as_lists)]


def with_absolute_paths(files: Files, *bases: Path) -> Files:
    """Make each path absolute, from the first of `bases` where it exists, else the first of all."""

    def locate(path: Path) -> Path:
        choices = [resolve_keeping_name(base / path.expanduser()) for base in bases]
        return next(filter(_exists, choices), choices[0])

    return {key: list(map(locate, paths)) for key, paths in files.items()}


def resolve_keeping_name(path: Path) -> Path:
    """Resolve links, but keep the name of a link to a file: that name tells what it holds."""
    return path.parent.resolve() / path.name if path.is_file() else path.resolve()


def files_key(kind: str, split: str | None) -> str:
    return f"{split}_{kind}" if split else kind


@dataclass(frozen=True)
class StatedFiles:
    files: Files
    listing: Listing

    def tables(self, kind: Kind, split: str | None = None) -> list[TableFile]:
        key = files_key(kind, split)
        return [self._table(key, path, kind) for path in self.files.get(key, ())]

    def image_folders(self, split: str | None = None) -> list[Directory]:
        key, found = files_key("images", split), []
        for path in self.files.get(key, ()):
            if not (folders := self.listing.image_folders(path)):
                raise self._error(key, path, "holds no images")
            found += folders
        return found

    def _table(self, key: str, path: Path, kind: Kind) -> TableFile:
        if path.suffix.lower() == ".parquet":
            for directory in self.listing.directories_under(path):
                for name in directory.table_names:
                    if name.endswith(f"_{task_of(kind)}.csv"):
                        return self.listing.table(directory, name)
            raise self._error(key, path, "has no such column")
        if (file := self.listing.file(path)) is None:
            raise self._error(key, path, "is not a file")
        return file

    def _error(self, key: str, path: Path, fault: str) -> ClefkitError:
        causes = [why for file, why in self.listing.unreadable.items() if path.is_relative_to(file)]
        fault = fault if _exists(path) else "does not exist"
        message = f"[files] gives {path} as {key}, and that {fault}."
        return ClefkitError(" ".join([message, *causes]))


def _exists(path: Path) -> bool:
    """A path that leads through a zip counts if the zip is there."""
    return path.exists() or any(parent.is_file() for parent in path.parents)
