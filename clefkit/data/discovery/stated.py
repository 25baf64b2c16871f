"""`[files]`: the tables and image folders that a user names outright."""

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


def _as_lists(table: Any) -> Any:
    if not isinstance(table, Mapping):
        return table
    for key in table:
        if key not in _KEYS:
            raise ValueError(f"it has no key '{key}'. {did_you_mean(key, _KEYS).rstrip('.')}")
    return {key: one if isinstance(one, list | tuple) else [one] for key, one in table.items()}


Files: TypeAlias = Annotated[dict[str, list[Path]], BeforeValidator(_as_lists)]


def located(files: Files, *bases: Path) -> Files:
    """Make the paths absolute, each from the first of the folders in which it lies."""

    def locate(path: Path) -> Path:
        choices = [resolved(base / path.expanduser()) for base in bases]
        return next(filter(_exists, choices), choices[0])

    return {key: list(map(locate, paths)) for key, paths in files.items()}


def resolved(path: Path) -> Path:
    """Resolve all but a link to a file, whose own name tells what it holds."""
    return path.parent.resolve() / path.name if path.is_file() else path.resolve()


def key_of(kind: str, split: str | None) -> str:
    return f"{split}_{kind}" if split else kind


@dataclass(frozen=True)
class StatedFiles:
    files: Files
    listing: Listing

    def tables(self, kind: Kind, split: str | None = None) -> list[TableFile]:
        key = key_of(kind, split)
        return [self._table(key, path, kind) for path in self.files.get(key, ())]

    def image_folders(self, split: str | None = None) -> list[Directory]:
        key, found = key_of("images", split), []
        for path in self.files.get(key, ()):
            if not (folders := self.listing.image_folders(path)):
                raise self._error(key, path, "holds no images")
            found += folders
        return found

    def _table(self, key: str, path: Path, kind: Kind) -> TableFile:
        if path.suffix.lower() == ".parquet":
            for directory in self.listing.below(path):
                for name in directory.table_names:
                    if name.endswith(f"_{task_of(kind)}.csv"):
                        return self.listing.table(directory, name)
            raise self._error(key, path, "has no such column")
        if (file := self.listing.file(path)) is None:
            raise self._error(key, path, "is not a file")
        return file

    def _error(self, key: str, path: Path, fault: str) -> ClefkitError:
        damaged = [
            why for file, why in self.listing.unreadable.items() if path.is_relative_to(file)
        ]
        fault = fault if _exists(path) else "does not exist"
        return ClefkitError(
            " ".join([f"[files] gives {path} as {key}, and that {fault}.", *damaged])
        )


def _exists(path: Path) -> bool:
    """A path that leads through a zip counts if the zip is there."""
    return path.exists() or any(parent.is_file() for parent in path.parents)
