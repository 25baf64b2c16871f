"""The candidates for each part of the data, and the one way to choose among them.

Whatever is wanted, a generator yields its groups of candidates, the most trusted first:

1. `stated`: what `[files]` gives for that split.
2. `pooled`: what `[files]` gives for all splits together.
3. `layout`: what the edition's `Layout` names.
4. `search`: what the listing holds, at any depth.

`first_offers` checks them in that order, and the first group with something to offer wins. Rivals
within that group raise an `AmbiguityError`. `DataFolder` decides whether that stops the command.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal, TypeAlias, TypeVar

from pydantic import BeforeValidator

from clefkit.api import Layout, Task
from clefkit.data.discovery.directory import Directory, ZipDirectory
from clefkit.data.discovery.listing import Listing, is_hidden
from clefkit.data.discovery.table_file import Kind, TableFile, task_of
from clefkit.errors import ClefkitError, did_you_mean
from clefkit.store.keys import file_digest

T = TypeVar("T")
R = TypeVar("R")

Source: TypeAlias = Literal["stated", "pooled", "layout", "search"]
Group: TypeAlias = dict[T, Source]
"""Tables or folders that compete on equal terms, each with its source."""

OF_ONE_SPLIT: tuple[Source, ...] = ("stated", "layout")
"""The sources that name a file for one split. A file from any other may hold several splits."""

_LABELS = ("concepts", "manual_concepts", "captions")
_KEYS = (
    *(prefix + kind for prefix in ("", "train_", "valid_") for kind in (*_LABELS, "images")),
    *("test_images", "test_ids", "concept_names", "attribution"),
)


def first_offers(groups: Iterable[Group[T]], check: Callable[[T, Source], R | None]) -> list[R]:
    """Return what the first useful group offers. `check` gives a candidate's offer, or None."""
    for group in groups:
        if offers := [offer for place, source in group.items() if (offer := check(place, source))]:
            return offers
    return []


def searched(places: Iterable[T]) -> Group[T]:
    return dict.fromkeys(places, "search")


class AmbiguityError(ClefkitError):
    """Several files could be the same part of the data, so the user must state one as `key`."""

    def __init__(self, conflict: str, key: str, rivals: Iterable[Source]) -> None:
        super().__init__(
            f"{conflict} Move the wrong one out of the data folder, or name the right one in "
            f'clefkit.toml, under [files] as {key} = "PATH".'
        )
        self.sources = set(rivals)


def _as_lists(table: Any) -> Any:
    if not isinstance(table, Mapping):
        return table
    for key in table:
        if key not in _KEYS:
            raise ValueError(f"it has no key '{key}'. {did_you_mean(key, _KEYS).rstrip('.')}")
    return {key: path if isinstance(path, list | tuple) else [path] for key, path in table.items()}


Files: TypeAlias = Annotated[dict[str, list[Path]], BeforeValidator(_as_lists)]
"""The `[files]` table of `clefkit.toml` or of a recipe."""


@dataclass(frozen=True)
class Candidates:
    """The tables and image folders that the user or the layout names, for one task."""

    listing: Listing
    files: Files
    layouts: Sequence[Layout]
    task: Task

    @cached_property
    def layout(self) -> Layout:
        """The first layout that matches a table of the task, else the first of all."""
        for layout in self.layouts:
            for split in ("train", "valid"):
                if self._first_match(_patterns(layout, self.task, split)):
                    return layout
        return self.layouts[0]

    @cached_property
    def follows_layout(self) -> bool:
        """Whether the layout gives both the training table and the training images."""
        return bool(self.table_in_use(self.task, "train") and self.layout_folders("train"))

    def stated_tables(self, kind: Kind, split: str | None = None) -> Group[TableFile]:
        key = files_key(kind, split)
        tables = (self._stated_table(key, path, kind) for path in self.files.get(key, ()))
        return dict.fromkeys(tables, "stated" if split else "pooled")

    def stated_folders(self, split: str | None = None) -> Group[Directory]:
        key, found = files_key("images", split), []
        for path in self.files.get(key, ()):
            if not (folders := self.listing.image_folders(path)):
                raise self._wrong_entry(key, path, "holds no images")
            found += folders
        return dict.fromkeys(found, "stated" if split else "pooled")

    def layout_tables(self, kind: Kind, split: str = "") -> Group[TableFile]:
        """Return the layout's table, as a group of one or none."""
        file = self._first_match(self.patterns(kind, split))
        return {file: "layout"} if file else {}

    def table_in_use(self, kind: Kind, split: str) -> Group[TableFile]:
        """Return the layout's table, unless a stated one takes its place."""
        is_stated = self.stated_tables(kind, split) or self.stated_tables(kind)
        return {} if is_stated else self.layout_tables(kind, split)

    def layout_folders(self, split: str) -> Group[Directory]:
        """Return the layout's folders, the fullest first: an unzip may have stopped half way."""
        patterns = self.patterns("images", split)
        on_disk = [path for pattern in patterns for path in self.glob(pattern) if path.is_dir()]
        found = [self.listing.folder(path) for path in on_disk]
        found += [folder for pattern in patterns for folder in self._in_zips(pattern)]
        found.sort(key=lambda folder: -len(folder.images))
        return {folder: "layout" for folder in found if folder.images}

    def patterns(self, kind: str, split: str) -> list[str]:
        return _patterns(self.layout, kind, split)

    def glob(self, pattern: str) -> list[Path]:
        """Return the matches, less the hidden ones that the pattern does not spell out."""
        root, literal = self.listing.root, PurePosixPath(pattern).parts

        def is_visible(path: Path) -> bool:
            parts = path.parts[len(root.parts) :]
            return all(part in literal or not is_hidden(part) for part in parts)

        return sorted(filter(is_visible, root.glob(pattern)))

    def _first_match(self, patterns: Sequence[str]) -> TableFile | None:
        """Return the first table that matches on the disk, else in a top-level zip."""
        for pattern in patterns:
            files = [path for path in self.glob(pattern) if path.is_file()]
            if len(files) > 1 and len(set(map(file_digest, files))) > 1:
                raise ClefkitError(f"Keep only one of {' and '.join(map(str, files))}.")
            if files:
                return self.listing.file(files[0])
        for pattern in patterns:
            parent, _, wanted = pattern.rpartition("/")
            for folder in self._in_zips(parent):
                for name in folder.names:
                    if fnmatchcase(name, wanted):
                        return self.listing.table(folder, name)
        return None

    def _in_zips(self, pattern: str) -> Iterator[ZipDirectory]:
        """Yield the folders that would match if a zip were unpacked in place or under its name."""
        for file in self.glob("*.zip"):
            for directory in self.listing.zip(file):
                places = (directory.folder, f"{file.stem}/{directory.folder}")
                if any(_matches(place, pattern) for place in places):
                    yield directory

    def _stated_table(self, key: str, path: Path, kind: Kind) -> TableFile:
        if path.suffix.lower() == ".parquet":
            for directory in self.listing.directories_under(path):
                for name in directory.table_names:
                    if name.endswith(f"_{task_of(kind)}.csv"):
                        return self.listing.table(directory, name)
            raise self._wrong_entry(key, path, "has no such column")
        if (file := self.listing.file(path)) is None:
            raise self._wrong_entry(key, path, "is not a file")
        return file

    def _wrong_entry(self, key: str, path: Path, fault: str) -> ClefkitError:
        causes = [why for file, why in self.listing.unreadable.items() if path.is_relative_to(file)]
        fault = fault if _exists(path) else "does not exist"
        message = f"[files] gives {path} as {key}, and that {fault}."
        return ClefkitError(" ".join([message, *causes]))


def files_key(kind: str, split: str | None) -> str:
    return f"{split}_{kind}" if split else kind


def with_absolute_paths(files: Files, *bases: Path) -> Files:
    """Make each path absolute, from the first of `bases` where it exists, else the first of all."""

    def locate(path: Path) -> Path:
        choices = [resolve_keeping_name(base / path.expanduser()) for base in bases]
        return next(filter(_exists, choices), choices[0])

    return {key: list(map(locate, paths)) for key, paths in files.items()}


def resolve_keeping_name(path: Path) -> Path:
    """Resolve links, but keep the name of a link to a file: that name tells what it holds."""
    return path.parent.resolve() / path.name if path.is_file() else path.resolve()


def _exists(path: Path) -> bool:
    """Say whether a path exists. One that leads through a zip counts if the zip is there."""
    return path.exists() or any(parent.is_file() for parent in path.parents)


def _patterns(layout: Layout, kind: str, split: str) -> list[str]:
    name = layout.split_names.get(split, split)
    patterns = getattr(layout, kind, ())
    return [pattern.format(split=name) if split else pattern for pattern in patterns]


def _matches(path: str, pattern: str) -> bool:
    parts, wanted = PurePosixPath(path).parts, PurePosixPath(pattern).parts
    return len(parts) == len(wanted) and all(map(fnmatchcase, parts, wanted))
