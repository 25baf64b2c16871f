"""Assigns a split and a track to each row of a table, which may pool several of both.

A row's split comes from the table's name, else a `split` column, else its ID, else the table's
folders. Its track comes from a `track` column, else its ID, else the table's path.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

from clefkit.api import Label
from clefkit.data.discovery import names
from clefkit.data.discovery.names import Track
from clefkit.data.discovery.table_file import TableFile
from clefkit.data.tables.findings import fatal
from clefkit.data.tables.reader import Table
from clefkit.data.tables.shape import plain_heading

T = TypeVar("T")

UNKNOWN_SPLIT = fatal("unknown split: it must be train, valid or test")
_SPLIT_HEADINGS = ("split", "subset", "partition")

Subsets: TypeAlias = dict[tuple[str | None, Track], list[str]]
"""IDs by split and track. The split is None where nothing names it."""


@dataclass(frozen=True)
class Rows:
    """The rows that one table has for a split, in the table's order."""

    file: TableFile
    table: Table
    tracks: dict[str, Track]
    """The rows' IDs, each with its track."""

    @property
    def labels(self) -> dict[str, Label]:
        return {image_id: self.table.labels[image_id] for image_id in self.tracks}


def divide_ids(ids: Iterable[str], folders: tuple[str, ...] = ()) -> Subsets:
    """Group IDs by the split and track that they name, else that their `folders` name."""
    groups = names.by_prefix(ids)
    tracks, folder_split = names.tracks_of(groups, folders), names.split_in(*folders)
    subsets: Subsets = {}
    for prefix, group in groups.items():
        split = names.split_in(prefix) or folder_split
        subsets.setdefault((split, tracks[prefix]), []).extend(group)
    return subsets


def tracks_by_id(ids: Collection[str], folders: tuple[str, ...] = ()) -> dict[str, Track]:
    subsets = divide_ids(ids, folders).items()
    tracks = {image_id: track for (_, track), group in subsets for image_id in group}
    return {image_id: tracks[image_id] for image_id in ids}


def divide_rows(file: TableFile, table: Table, split: str | None) -> Subsets:
    """Group a table's IDs by split and track. A given `split` applies to all rows."""
    splits, unknown = _read_column(file, table, () if split else _SPLIT_HEADINGS, _parse_split)
    # A column that never names a split, such as one of fold numbers, is ignored.
    for image_id, text in unknown.items() if splits else ():
        table.findings.add(UNKNOWN_SPLIT, table.lines[image_id], text)
    tracks, unknown = _read_column(file, table, ("track",), names.track_in)
    tracks = {} if unknown else tracks
    subsets: Subsets = {}
    for (id_split, track), ids in divide_ids(table.labels, file.parts).items():
        if not splits and not tracks:
            subsets.setdefault((split or id_split, track), []).extend(ids)
            continue
        for image_id in ids:
            subset = (split or splits.get(image_id, id_split), tracks.get(image_id, track))
            subsets.setdefault(subset, []).append(image_id)
    return subsets


def rows_with_ids(file: TableFile, table: Table, tracks: Mapping[str, Track]) -> Rows:
    return Rows(file, table, {key: tracks[key] for key in table.labels if key in tracks})


def _parse_split(cell: str) -> str | None:
    return "valid" if cell.lower() == "dev" else names.split_in(cell)


def _read_column(
    file: TableFile, table: Table, headings: Collection[str], parse: Callable[[str], T | None]
) -> tuple[dict[str, T], dict[str, str]]:
    """Parse the column with one of `headings`. Return by ID the values, and the unparsed cells."""
    header = [plain_heading(cell) for cell in table.shape.header or ()]
    column = next((at for at, heading in enumerate(header) if heading in headings), None)
    if column is None or table.findings.fatal:
        return {}, {}
    cells = file.cells()
    pairs = zip(cells.ids, cells.column(column), strict=True)
    texts = {image_id: text for image_id, text in pairs if text and image_id in table.labels}
    found = {image_id: value for image_id, text in texts.items() if (value := parse(text))}
    return found, {image_id: text for image_id, text in texts.items() if image_id not in found}
