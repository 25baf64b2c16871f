"""Tells the split and the track of each row of a table that may pool several."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

from clefkit.api.records import Label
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
"""IDs by their split, where anything tells it, and their track."""


@dataclass(frozen=True)
class Rows:
    """The rows that one table has for a split, in the table's order."""

    file: TableFile
    table: Table
    tracks: dict[str, Track]
    """The track of each of their IDs."""

    @property
    def labels(self) -> dict[str, Label]:
        return {image_id: self.table.labels[image_id] for image_id in self.tracks}


def divide_ids(ids: Iterable[str], folders: tuple[str, ...] = ()) -> Subsets:
    """Go by each ID, else by the folders in which it was found."""
    groups = names.by_prefix(ids)
    tracks, usual = names.tracks_of(groups, folders), names.split_in(*folders)
    subsets: Subsets = {}
    for prefix, some in groups.items():
        subsets.setdefault((names.split_in(prefix) or usual, tracks[prefix]), []).extend(some)
    return subsets


def divide_rows(file: TableFile, table: Table, split: str | None) -> Subsets:
    """Go by the table's own `split` if it has one, else by its columns, IDs and folders."""
    splits, unknown = _column(file, table, () if split else _SPLIT_HEADINGS, _split)
    # A column with no split's name at all, such as one of fold numbers, is about something else.
    for image_id, text in unknown.items() if splits else ():
        table.findings.add(UNKNOWN_SPLIT, table.lines[image_id], text)
    tracks, unknown = _column(file, table, ("track",), names.track_in)
    tracks = {} if unknown else tracks
    subsets: Subsets = {}
    for (of_id, track), ids in divide_ids(table.labels, file.parts).items():
        if not splits and not tracks:
            subsets.setdefault((split or of_id, track), []).extend(ids)
        for one in ids if splits or tracks else ():
            place = (split or splits.get(one, of_id), tracks.get(one, track))
            subsets.setdefault(place, []).append(one)
    return subsets


def rows_of(file: TableFile, table: Table, tracks: Mapping[str, Track]) -> Rows:
    return Rows(file, table, {key: tracks[key] for key in table.labels if key in tracks})


def _split(cell: str) -> str | None:
    return "valid" if cell.lower() == "dev" else names.split_in(cell)


def _column(
    file: TableFile, table: Table, headings: Collection[str], meaning: Callable[[str], T | None]
) -> tuple[dict[str, T], dict[str, str]]:
    """Return what a column means for each ID, and the cells that mean nothing."""
    header = [plain_heading(cell) for cell in table.shape.header or ()]
    column = next((at for at, heading in enumerate(header) if heading in headings), None)
    if column is None or table.findings.fatal:
        return {}, {}
    cells = file.cells()
    pairs = zip(cells.ids, cells.column(column), strict=True)
    texts = {image_id: text for image_id, text in pairs if text and image_id in table.labels}
    found = {image_id: value for image_id, text in texts.items() if (value := meaning(text))}
    return found, {image_id: text for image_id, text in texts.items() if image_id not in found}
