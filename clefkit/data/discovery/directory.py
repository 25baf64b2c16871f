"""One folder of a data set: on the disk, in a zip, or as the Parquet shards of a split.

It knows its files, its image IDs and the split that it names. Packed files are unpacked into the
cache when they are needed, and no file is ever written outside the target folder.
"""

import errno
import re
import shutil
import zipfile
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from string import digits
from typing import Any

from clefkit.api import Context, Reporter, Task
from clefkit.data.discovery.names import Track, by_prefix, split_in, tracks_of
from clefkit.data.ids import is_image_name, without_ending
from clefkit.data.tables.headings import ID_NAMES, TASK_OF_NAME, plain_heading
from clefkit.data.tables.json_lines import JSON_LINES_ENDINGS
from clefkit.data.tables.shape import HEADERS
from clefkit.data.tables.text import ZIP_ERRORS
from clefkit.data.tables.writer import write_csv
from clefkit.errors import ClefkitError, brief_cause
from clefkit.store.steps import StepCache
from clefkit.tasks import TASKS

TABLE_ENDINGS = (".csv", ".tsv", ".txt", *JSON_LINES_ENDINGS)

_UNSUPPORTED_IMAGE_ENDINGS = (
    *(".avif", ".dcm", ".dicom", ".heic", ".j2k", ".jfif", ".jp2", ".jpe", ".jxl"),
    *(".nii", ".nii.gz", ".pgm", ".ppm"),
)
_NON_IMAGE_ENDINGS = (*TABLE_ENDINGS, ".json", ".md", ".npy", ".npz", ".pt", ".xml", ".zip")

_SHARD = re.compile(r"(.*)-(\d+)-of-(\d+)(?:-[0-9a-f]+)?")
_BATCH_ROWS = 64


@dataclass(frozen=True, kw_only=True, eq=False)
class Directory:
    path: Path
    """The path that messages show. It may lead through a zip, as in `dev.zip/images`."""
    parts: tuple[str, ...]
    """The folder names from the data folder down, which may tell the split and the track."""
    names: Sequence[str]
    """The names of its files."""
    packed = False

    @cached_property
    def split(self) -> str | None:
        return split_in(*self.parts)

    @cached_property
    def images(self) -> dict[str, tuple[str, ...]]:
        return images_by_id(self.names)

    @cached_property
    def unreadable(self) -> set[str]:
        """The IDs of the images whose only file has an unsupported ending."""
        return {key for key, names in self.images.items() if not is_image_name(names[0])}

    @cached_property
    def table_names(self) -> list[str]:
        return [name for name in self.names if name.lower().endswith(TABLE_ENDINGS)]

    @cached_property
    def groups(self) -> list[tuple[str, Track, list[str]]]:
        """The prefix, track and IDs of each group of IDs that differ only in their last number."""
        groups = by_prefix(self.images)
        tracks = tracks_of(groups, self.parts)
        return [(prefix, tracks[prefix], ids) for prefix, ids in groups.items()]

    def has_any(self, ids: Collection[str]) -> bool:
        return bool(self.images) and not self.images.keys().isdisjoint(ids)

    def ids_in(self, track: Track) -> set[str]:
        return {image_id for _, own, ids in self.groups if own == track for image_id in ids}

    @cached_property
    def image_folder(self) -> Path:
        """The folder on the disk that holds the images. Packed images are unpacked now."""
        return self.unpack([name for name in self.names if is_image_name(name)])

    def unpack(self, names: Sequence[str]) -> Path:
        """Return a folder on the disk that has these files."""
        return self.path

    def path_of(self, name: str) -> Path:
        return self.path / name

    def size(self, name: str) -> int | None:
        """Return a file's size in bytes, or None if it is unknown."""
        try:
            return (self.path / name).stat().st_size
        except OSError:
            return None


def common_parts(directories: Sequence[Directory]) -> tuple[str, ...]:
    """Return the leading folder names that all these directories share."""
    levels = zip(*(folder.parts for folder in directories), strict=False)
    return tuple(names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels))


def images_by_id(names: Iterable[str]) -> dict[str, tuple[str, ...]]:
    """Return the file names of each image ID. Several files can share an ID.

    A file with an unsupported ending counts too if it has an image format's ending, or is numbered
    like the images beside it. It is then reported as a fault, instead of being overlooked.
    """
    found: dict[str, tuple[str, ...]] = {}
    others = []
    for name in names:
        if is_image_name(name):
            image_id = name.rpartition(".")[0]
            found[image_id] = (*found[image_id], name) if image_id in found else (name,)
        elif not name.lower().endswith(_NON_IMAGE_ENDINGS):
            others.append(name)
    prefixes = by_prefix(found) if others else {}
    for name in others:
        image_id = without_ending(name.removesuffix(".gz").rsplit(".", 1)[0])
        numbered_alike = image_id != (prefix := image_id.rstrip(digits)) and prefix in prefixes
        if numbered_alike or name.lower().endswith(_UNSUPPORTED_IMAGE_ENDINGS):
            found.setdefault(image_id, (name,))
    return found


class Archive:
    """An open zip of data."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.folders: dict[str, dict[str, zipfile.ZipInfo]] = {}
        """The zip's entries, by folder and then by file name."""
        try:
            # Kept open: reading the list of 100,000 files again would take a second each time.
            self._zip = zipfile.ZipFile(path)
        except ZIP_ERRORS as error:
            raise damaged(path, error) from error
        except OSError as error:
            raise ClefkitError(f"{path} cannot be read: {error.strerror}.") from error
        for entry in self._zip.infolist():
            folder, _, name = entry.filename.replace("\\", "/").rpartition("/")
            if name and not name.startswith(".") and ":" not in name:
                self.folders.setdefault(folder, {})[name] = entry

    def unpack(self, folder: str, names: Sequence[str], cache: StepCache) -> Path:
        """Unpack files of one folder into the cache, under their bare names, and return where."""
        entries = {name: self.folders[folder][name] for name in names}

        def work(target: Path, step: Context) -> None:
            size = self._require_room(
                entries.values(), target, "put the runs folder on another disk"
            )
            if len(entries) > 1:
                step.note(f"Unpacking {size / 1e6:,.0f} MB of {self.path.name} into the cache.")
            paths = {target / self.path.stem / name: entry for name, entry in entries.items()}
            self._extract(paths, step)

        key = {name: [entry.CRC, entry.file_size] for name, entry in entries.items()}
        step = cache.run("unpack", {"zip": self.path.stem, "files": key}, work)
        return step.folder / self.path.stem

    def unpack_in_place(self, reporter: Reporter) -> None:
        """Unpack beside the zip, skipping the files that are already there."""
        for folder in self.folders:
            if folder.startswith("/") or ":" in folder or ".." in folder.split("/"):
                raise ClefkitError(
                    f"{self.path} was not unpacked: its folder '{folder}' would lie outside "
                    f"{self.path.parent}."
                )
        entries = {
            self.path.parent / folder / name: entry
            for folder, files in self.folders.items()
            for name, entry in files.items()
        }
        missing = {path: entry for path, entry in entries.items() if not path.exists()}
        changed = [
            path
            for path, entry in entries.items()
            if path not in missing and path.stat().st_size != entry.file_size
        ]
        if changed:
            reporter.warn(
                f"Files that differ from those in {self.path.name} were left as they are: "
                f"{len(changed):,}, such as {changed[0]}. Delete them to have them restored."
            )
        self._require_room(missing.values(), self.path.parent, "use another disk")
        self._extract(missing, reporter)

    def _require_room(self, entries: Iterable[zipfile.ZipInfo], folder: Path, remedy: str) -> int:
        size = sum(entry.file_size for entry in entries)
        if size > shutil.disk_usage(folder).free:
            raise ClefkitError(
                f"Unpacking {self.path} needs {size / 1e9:.1f} GB, more than is free in "
                f"{folder}. Make room, or {remedy}."
            )
        return size

    def _extract(self, entries: Mapping[Path, zipfile.ZipInfo], reporter: Reporter) -> None:
        try:
            with reporter.progress(f"Unpacking {self.path.name}", len(entries)) as advance:
                for path, entry in entries.items():
                    path.parent.mkdir(parents=True, exist_ok=True)
                    unfinished = path.with_name(".unpacking")
                    with self._zip.open(entry) as source, unfinished.open("wb") as copy:
                        shutil.copyfileobj(source, copy)
                    unfinished.replace(path)
                    advance(1)
        except (*ZIP_ERRORS, OSError) as error:
            if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
                raise  # The disk failed, not the zip.
            raise damaged(self.path, error) from error


@dataclass(frozen=True, kw_only=True, eq=False)
class ZipDirectory(Directory):
    archive: Archive
    folder: str
    cache: StepCache
    packed = True

    def unpack(self, names: Sequence[str]) -> Path:
        return self.archive.unpack(self.folder, names, self.cache)

    def size(self, name: str) -> int:
        return self.archive.folders[self.folder][name].file_size


@dataclass(frozen=True, kw_only=True, eq=False)
class ParquetDirectory(Directory):
    """The shards of a Hugging Face split, presented as a folder of images and CSV tables.

    `eltorio/ROCOv2-radiology` has the columns `image`, `image_id`, `caption` and `cui`, going by
    public code that reads it. Each file's name gives its split.
    """

    shards: Sequence[Path]
    ids: Sequence[str]
    image_column: str | None
    tables: dict[str, tuple[Task, str]]
    """For each CSV file name, its task and the Parquet column of its labels."""
    cache: StepCache
    packed = True

    def path_of(self, name: str) -> Path:
        return self.path

    def size(self, name: str) -> None:
        return None

    def unpack(self, names: Sequence[str]) -> Path:
        table = names[0] if names[0] in self.tables else None

        def work(folder: Path, step: Context) -> None:
            if table:
                self._write_table(folder / table)
            else:
                self._write_images(folder, step)

        # Hashing gigabytes for every command would take minutes. Later steps do hash the pixels.
        stamps = [
            (shard.name, shard.stat().st_size, shard.stat().st_mtime_ns) for shard in self.shards
        ]
        return self.cache.run("unpack", {"parquet": stamps, "table": table}, work).folder

    def _write_table(self, path: Path) -> None:
        task, column = self.tables[path.name]
        join = TASKS[task].separator.join
        labels = (
            join(map(str, filter(None, cell))) if isinstance(cell, list) else cell
            for cell in _cells(self.shards, column)
        )
        write_csv(path, HEADERS[task], zip(self.ids, labels, strict=True))

    def _write_images(self, folder: Path, step: Context) -> None:
        assert self.image_column
        step.note(f"Unpacking {len(self.ids):,} images of {self.path.name} into the cache.")
        cells = _cells(self.shards, self.image_column)
        with step.progress(f"Unpacking {self.path.name}", len(self.ids)) as advance:
            for image_id, cell in zip(self.ids, cells, strict=True):
                content = cell["bytes"] if isinstance(cell, dict) else cell
                # A row with no bytes gives an empty file, which is later reported as a fault.
                (folder / _image_name(image_id)).write_bytes(content or b"")
                advance(1)


def damaged(path: Path, cause: object) -> ClefkitError:
    return ClefkitError(f"{path} is damaged or cut off ({cause}). Download it again.")


def group_shards(files: Iterable[Path]) -> dict[str, list[Path]]:
    """Group shards such as `train-00000-of-00027.parquet` by the name that they share."""
    groups: dict[str, list[Path]] = {}
    for file in sorted(files):
        shard = _SHARD.fullmatch(file.stem)
        groups.setdefault(shard[1] if shard else file.stem, []).append(file)
    return groups


def open_parquet(
    name: str, shards: Sequence[Path], parents: tuple[str, ...], cache: StepCache
) -> ParquetDirectory:
    """Open a split's shards. This reads only the IDs."""
    path = shards[0] if len(shards) == 1 else shards[0].with_name(f"{name}-*.parquet")
    if (shard := _SHARD.fullmatch(shards[0].stem)) and len(shards) != int(shard[3]):
        raise ClefkitError(
            f"{path} should be {int(shard[3])} files, and is {len(shards)}. Download them again."
        )
    types = {field.name: str(field.type) for field in _open(shards[0]).schema_arrow}
    headings = {column: plain_heading(column) for column in types}
    image_column = next((column for column in types if "binary" in types[column]), None)
    id_columns = [
        column for column in types if headings[column] in ID_NAMES and column != image_column
    ]
    if not id_columns:
        raise ClefkitError(f"{path} has no column of IDs. Its columns: {', '.join(types)}.")
    ids = [_safe_id(cell, path) for cell in _cells(shards, id_columns[0])]
    tables = {
        f"{name}_{task}.csv": (task, column)
        for column in types
        if (task := TASK_OF_NAME.get(headings[column]))
    }
    return ParquetDirectory(
        path=path,
        parts=(*parents, name),
        names=[*tables, *(map(_image_name, ids) if image_column else ())],
        shards=shards,
        ids=ids,
        image_column=image_column,
        tables=tables,
        cache=cache,
    )


def _image_name(image_id: str) -> str:
    # The decoder detects the format from the content, so `.jpg` serves for all.
    return f"{image_id}.jpg"


def _safe_id(cell: object, source: Path) -> str:
    """Return the ID in a cell. It becomes a file's name, so it must not lead out of its folder."""
    image_id = without_ending(re.split(r"[/\\]", str(cell).strip())[-1])
    if cell is None or not image_id or not image_id.isprintable() or ":" in image_id:
        raise ClefkitError(f"{source} has a row whose ID, {cell!r}, cannot name an image.")
    return image_id


def _open(shard: Path) -> Any:
    try:
        from pyarrow import ArrowException, parquet
    except ImportError:
        raise ClefkitError(
            f'{shard.parent} has Parquet files, which need pyarrow: pip install ".[parquet]".'
        ) from None
    try:
        return parquet.ParquetFile(shard)
    except (ArrowException, OSError) as error:
        raise damaged(shard, brief_cause(error)) from error


def _cells(shards: Sequence[Path], column: str) -> Iterator[Any]:
    from pyarrow import ArrowException

    for shard in shards:
        with _open(shard) as file:
            if column not in file.schema_arrow.names:
                raise ClefkitError(f"{shard} lacks the column '{column}' of {shards[0].name}.")
            try:
                for batch in file.iter_batches(_BATCH_ROWS, columns=[column]):
                    yield from batch.column(0).to_pylist()
            except (ArrowException, OSError) as error:
                raise damaged(shard, brief_cause(error)) from error
