"""Lists every folder and table below a data folder, also inside zips and Parquet files.

The walk skips hidden folders, clefkit's runs and Python environments. It chooses nothing: the
finders pick from `Listing.directories` and `Listing.tables`.
"""

import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import groupby
from pathlib import Path

from clefkit.data.discovery import names
from clefkit.data.discovery.directory import (
    Archive,
    Directory,
    ZipDirectory,
    common_parts,
    group_shards,
    open_parquet,
)
from clefkit.data.discovery.table_file import TableFile
from clefkit.data.tables.id_column import KnownIds
from clefkit.data.tables.text import checked_encoding
from clefkit.errors import ClefkitError
from clefkit.store.runs import MANIFEST, RECIPE
from clefkit.store.steps import StepCache

_SYSTEM_FOLDERS = {"__MACOSX", "__pycache__", "$RECYCLE.BIN", "@eaDir", "lost+found"}
_OTHER_ARCHIVES = (".7z", ".rar", ".tar", ".tar.gz", ".tgz", ".tar.xz", ".csv.gz", ".tsv.gz")
_OTHER_TABLES = (".arrow", ".json", ".ods", ".xls", ".xlsx")
# A folder with more has one text file for each image, and reading them all would take minutes.
_MOST_TABLES_IN_A_FOLDER = 200
_LINES_SHOWN = 12


class Listing:
    """The contents of a data folder. Each folder is listed once, and nothing is written to it."""

    def __init__(
        self,
        root: Path,
        cache: StepCache,
        *,
        excluded: Collection[Path] = (),
        stated_images: Collection[Path] = (),
        search: bool = True,
        encoding: str | None = None,
    ) -> None:
        self.root = root
        self.cache = cache
        self.encoding = checked_encoding(encoding)
        self.unreadable: dict[Path, str] = {}
        """The archives and folders that could not be opened, each with a message."""
        self._excluded = set(excluded)
        self._stated_images = stated_images
        self._search = search
        self._scanned: dict[Path, tuple[Directory, list[str]]] = {}
        self._zips: dict[Path, list[ZipDirectory]] = {}
        self._image_folders: dict[Path, list[Directory]] = {}
        self._tables: dict[tuple[Path, str], TableFile] = {}

    @cached_property
    def all_directories(self) -> list[Directory]:
        found = self.directories_under(self.root) if self._search else []
        return _with_dev_as_valid(
            _ignore_wrapper_names([folder for folder in found if folder.names])
        )

    @cached_property
    def directories(self) -> list[Directory]:
        """The folders that may hold data: all but those named like a model's output."""
        return [
            folder for folder in self.all_directories if not any(map(names.is_output, folder.parts))
        ]

    @cached_property
    def tables(self) -> list[TableFile]:
        """The files with a table's ending: unpacked before packed, and then shallow before deep."""
        files = [
            self.table(directory, name)
            for directory in self.directories
            if len(listed := directory.table_names) <= _MOST_TABLES_IN_A_FOLDER
            for name in listed
        ]
        return sorted(files, key=lambda file: (file.directory.packed, len(file.parts), file.path))

    @cached_property
    def image_ids(self) -> set[str]:
        """The IDs of the images below the data folder, and in the stated folders."""
        stated = (folder for path in self._stated_images for folder in self.image_folders(path))
        return {image_id for folder in (*self.directories, *stated) for image_id in folder.images}

    def table(self, directory: Directory, name: str) -> TableFile:
        file = TableFile(directory, name, self.encoding, lambda: self.image_ids, in_data=True)
        return self._tables.setdefault((directory.path, name), file)

    def file(self, path: Path) -> TableFile | None:
        """Return the file at a path, which may lead through a zip."""
        if path.is_file():
            return self.table(self.folder(path.parent), path.name)
        for directory in () if path.parent.is_dir() else self.directories_under(path.parent):
            if directory.path == path.parent and path.name in directory.names:
                return self.table(directory, path.name)
        return None

    def folder(self, path: Path) -> Directory:
        return self._scan(path)[0]

    def zip(self, path: Path) -> list[ZipDirectory]:
        """Return the folders in a zip, or none if it is damaged."""
        if path not in self._zips:
            self._zips[path] = []
            try:
                archive = Archive(path)
            except ClefkitError as error:
                self.unreadable[path] = str(error)
                return []
            outer = (*self._parts(path)[:-1], path.stem)
            for folder, entries in sorted(archive.folders.items()):
                inner = [part for part in folder.split("/") if part not in ("", ".", "..")]
                if not any(map(is_hidden, inner)):
                    directory = ZipDirectory(
                        path=path.joinpath(*inner),
                        parts=_without_repeats((*outer, *inner)),
                        names=sorted(entries),
                        archive=archive,
                        folder=folder,
                        cache=self.cache,
                    )
                    self._zips[path].append(directory)
        return self._zips[path]

    def directories_under(self, path: Path) -> list[Directory]:
        """Return the folders at or below a path, which may be a zip or lead through one."""
        if path.is_dir():
            return list(self._walk(path, (path.resolve(),)))
        if path.suffix.lower() == ".parquet":
            # One shard stands for its whole split.
            for name, shards in group_shards(path.parent.glob("*.parquet")).items():
                if path in shards:
                    return [open_parquet(name, shards, self._parts(path)[:-1], self.cache)]
            return []
        zips = (file for file in (path, *path.parents) if _is_zip(file.name) and file.is_file())
        return [
            folder for file in zips for folder in self.zip(file) if folder.path.is_relative_to(path)
        ]

    def image_folders(self, path: Path) -> list[Directory]:
        if path not in self._image_folders:
            folders = self.directories_under(path)
            self._image_folders[path] = [folder for folder in folders if folder.images]
        return self._image_folders[path]

    def short(self, path: Path) -> Path:
        return path.relative_to(self.root) if path.is_relative_to(self.root) else path

    def describe(self) -> list[str]:
        """Return a line for each table and each folder of images, to show what was seen."""
        tables = [f"{self.short(file.path)}: {file.describe()}" for file in self.tables]
        folders = [
            f"{self.short(folder.path)}: {len(ids):,} images, such as {min(ids)}"
            + ("" if folder in self.directories else " (named like a model's output, so not read)")
            for folder in sorted(self.all_directories, key=lambda folder: -len(folder.images))
            if (ids := folder.images)
        ]
        lines = []
        for section in (tables, folders, list(dict.fromkeys(self.passed_over.values()))):
            lines += section[:_LINES_SHOWN]
            if len(section) > _LINES_SHOWN:
                lines.append(f"and {len(section) - _LINES_SHOWN:,} more")
        return lines

    @property
    def passed_over(self) -> dict[Path, str]:
        """The files and folders that may hold data but were not read, each with a message."""
        found = {}
        for directory in self.directories:
            only_images = len(directory.names) <= len(directory.images)
            for name in () if only_images else directory.names:
                path, lower = directory.path / name, name.lower()
                nested = directory.packed and lower.endswith((".zip", ".parquet"))
                if nested or lower.endswith(_OTHER_ARCHIVES):
                    found[path] = f"{path} was not opened. Unpack it first."
                elif lower.endswith(_OTHER_TABLES) and names.words(name) & names.LABEL_WORDS:
                    found[path] = f"{path} was not read. If it holds labels, save it as CSV."
        return self.unreadable | found

    def _walk(self, path: Path, visited: tuple[Path, ...]) -> Iterator[Directory]:
        directory, folders = self._scan(path)
        if len(visited) > 1 and _is_run_or_environment(directory, folders):
            return
        yield directory
        packed = [name for name in directory.names if name.lower().endswith((".zip", ".parquet"))]
        for name in filter(_is_zip, packed):
            yield from self.zip(path / name)
        parquet = (path / name for name in packed if not _is_zip(name))
        for name, shards in group_shards(parquet).items():
            try:
                yield open_parquet(name, shards, directory.parts, self.cache)
            except ClefkitError as error:
                self.unreadable[shards[0]] = str(error)
        for name in folders:
            with suppress(RuntimeError):  # Raised for a link to itself.
                target = (path / name).resolve()
                leads_back = any(above.is_relative_to(target) for above in visited)
                if not leads_back and target not in self._excluded:
                    yield from self._walk(path / name, (*visited, target))

    def _scan(self, path: Path) -> tuple[Directory, list[str]]:
        if path not in self._scanned:
            files: list[str] = []
            folders: list[str] = []
            try:
                with os.scandir(path) as entries:
                    for entry in entries:
                        if not is_hidden(entry.name) and (kind := _kind_of(entry)):
                            (folders if kind == "folder" else files).append(entry.name)
            except OSError as error:
                self.unreadable[path] = f"{path} cannot be read: {error.strerror}."
            directory = Directory(path=path, parts=self._parts(path), names=sorted(files))
            self._scanned[path] = directory, sorted(folders)
        return self._scanned[path]

    def _parts(self, path: Path) -> tuple[str, ...]:
        inside = path.is_relative_to(self.root)
        return _without_repeats(path.relative_to(self.root).parts if inside else path.parts[-2:])


def holds_images(path: Path, cache: StepCache) -> bool:
    """Say whether a path is a folder, a Parquet file or a zip with images, and so no table."""
    if path.is_dir() or (path.suffix.lower() == ".parquet" and path.is_file()):
        return True
    is_zip = path.suffix.lower() == ".zip"
    return is_zip and any(folder.images for folder in Listing(path, cache).directories_under(path))


def open_table(
    path: Path, cache: StepCache, encoding: str | None, known: KnownIds = tuple
) -> TableFile:
    """Open a table on the disk, or by a path that leads through a zip."""
    in_zip = None if path.exists() else Listing(path.parent, cache, encoding=encoding).file(path)
    folder = Directory(path=path.parent, parts=path.absolute().parent.parts[-1:], names=[])
    return TableFile(in_zip.directory if in_zip else folder, path.name, encoding, known)


def is_hidden(name: str) -> bool:
    # macOS leaves a `._name` beside each file on a foreign disk, and Office a `~$name`.
    return name.startswith((".", "~$")) or name in _SYSTEM_FOLDERS


def _kind_of(entry: os.DirEntry[str]) -> str | None:
    """Return "folder", "file" (also for a broken link), or None for a pipe, which would hang."""
    with suppress(OSError):
        if entry.is_dir():
            return "folder"
        if not entry.is_file() and Path(entry).exists():
            return None
    return "file"


def _is_zip(name: str) -> bool:
    return name.lower().endswith(".zip")


def _is_run_or_environment(directory: Directory, folders: Sequence[str]) -> bool:
    is_run = MANIFEST in directory.names and RECIPE in directory.names
    return is_run or "pyvenv.cfg" in directory.names or "conda-meta" in folders


def _without_repeats(parts: Sequence[str]) -> tuple[str, ...]:
    """Give `a.zip/a/images` and `a/a/images` the parts of `a/images`."""
    return tuple(name for name, _ in groupby(parts))


def _with_dev_as_valid(directories: list[Directory]) -> list[Directory]:
    """Write `valid` in `parts` for a folder `dev` that lies beside a folder `train`."""
    inside: dict[tuple[str, ...], set[str]] = {}
    for directory in directories:
        for at, name in enumerate(directory.parts):
            inside.setdefault(directory.parts[:at], set()).add(name)

    def renamed(directory: Directory) -> Directory:
        parts = directory.parts
        new = tuple(names.dev_as_valid(name, inside[parts[:at]]) for at, name in enumerate(parts))
        return directory if new == parts else replace(directory, parts=new)

    return list(map(renamed, directories))


def _ignore_wrapper_names(directories: list[Directory]) -> list[Directory]:
    """Drop from `parts` the folders that wrap a whole data set, so that their names are ignored.

    `test_area/` around `train/` and `test/` is a wrapper. `test/` around only `images/` is not.
    """
    with_data = [folder for folder in directories if folder.images or folder.table_names]
    wrappers = {
        directory.parts[: at + 1]
        for directory in with_data
        for at, name in enumerate(directory.parts)
        if names.split_in(name) == "test"
        and any(map(names.mentions_training, directory.parts[at + 1 :]))
    }
    shared = common_parts(with_data)
    inner_names: list[str] = []
    for folder in with_data if shared else ():
        inner_names += [*folder.parts[len(shared) :], *folder.table_names]
        inner_names += [prefix for prefix, _, _ in folder.groups]
    if any(map(names.mentions_training, inner_names)):
        wrappers |= {shared[: at + 1] for at in range(len(shared))}

    def unwrapped(directory: Directory) -> Directory:
        parts = directory.parts
        kept = tuple(name for at, name in enumerate(parts) if parts[: at + 1] not in wrappers)
        return directory if kept == parts else replace(directory, parts=kept)

    return list(map(unwrapped, directories))
