"""Presents the Parquet shards of a Hugging Face split as one folder of images and CSV tables."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from clefkit.api import Context, Task
from clefkit.data.discovery.archives import damaged
from clefkit.data.discovery.directory import Directory
from clefkit.data.ids import without_ending
from clefkit.data.tables.shape import HEADERS, ID_NAMES, TASK_OF_NAME, plain_heading
from clefkit.data.tables.writer import write_csv
from clefkit.errors import ClefkitError, brief_cause
from clefkit.store.steps import StepCache
from clefkit.tasks import TASKS

_SHARD = re.compile(r"(.*)-(\d+)-of-(\d+)(?:-[0-9a-f]+)?")
_BATCH_ROWS = 64


@dataclass(frozen=True, kw_only=True, eq=False)
class ParquetDirectory(Directory):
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
        stamps = [(one.name, one.stat().st_size, one.stat().st_mtime_ns) for one in self.shards]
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
    """Read only the IDs. Images and labels are unpacked when they are needed."""
    path = shards[0] if len(shards) == 1 else shards[0].with_name(f"{name}-*.parquet")
    if (shard := _SHARD.fullmatch(shards[0].stem)) and len(shards) != int(shard[3]):
        raise ClefkitError(
            f"{path} should be {int(shard[3])} files, and is {len(shards)}. Download them again."
        )
    types = {field.name: str(field.type) for field in _open(shards[0]).schema_arrow}
    headings = {column: plain_heading(column) for column in types}
    image_column = next((one for one in types if "binary" in types[one]), None)
    id_columns = [one for one in types if headings[one] in ID_NAMES and one != image_column]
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
    """An ID becomes a file's name, so it must not lead out of its folder."""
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
