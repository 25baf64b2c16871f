"""Takes, from a table or folder that pools splits and tracks, the IDs that a file is about."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from clefkit.data.discovery.directory import Directory
from clefkit.data.discovery.listing import Listing
from clefkit.data.discovery.names import Track, TrackChoice, tracks_chosen
from clefkit.data.discovery.rows import Subsets, divide_ids, divide_rows
from clefkit.data.discovery.table_file import TableFile
from clefkit.data.tables.reader import Table
from clefkit.errors import ClefkitError
from clefkit.store.steps import StepCache


@dataclass(frozen=True)
class Selection:
    ids: dict[str, Track]
    """In their given order, each with its track."""
    split: str | None
    """Their split, if others were left out."""
    other_track: set[str]
    """The IDs that were left out because another track was asked for."""

    def __str__(self) -> str:
        tracks = set(self.ids.values())
        track = f"the {tracks.pop()} track" if len(tracks) == 1 else "both tracks"
        return f"{self.split} in {track}" if self.split else track


def holds_images(path: Path, cache: StepCache) -> bool:
    """Tell a folder, a zip of one or a Parquet file from a table, which may be zipped too."""
    if path.is_dir() or (path.suffix.lower() == ".parquet" and path.is_file()):
        return True
    is_zip = path.suffix.lower() == ".zip"
    return is_zip and any(one.images for one in Listing(path, cache).below(path))


def open_table(path: Path, cache: StepCache, encoding: str | None) -> TableFile:
    """Open a table on the disk, or by a path that leads through a zip."""
    in_zip = None if path.exists() else Listing(path.parent, cache, encoding=encoding).file(path)
    folder = Directory(path=path.parent, parts=path.absolute().parent.parts[-1:], names=[])
    return in_zip or TableFile(folder, path.name, encoding)


def select_rows(
    file: TableFile, table: Table, predicted: Collection[str], track: TrackChoice | None
) -> Selection:
    # A table that is named for the file's split is one split, whatever its IDs once were.
    is_whole = any(split in (file.split, None) for split, _ in divide_ids(predicted))
    subsets = divide_rows(file, table, file.split if is_whole else None)
    return select(list(table.labels), subsets, predicted, track, file.path)


def select(
    ids: Sequence[str],
    subsets: Subsets,
    predicted: Collection[str],
    track: TrackChoice | None,
    source: Path,
) -> Selection:
    """Take the split that has most of the file's rows, and any other that the file mostly covers.

    Of those, take the stated tracks, or else each of which the file has a row.
    """
    shared: Counter[str | None] = Counter()
    sizes: Counter[str | None] = Counter()
    for (split, _), some in subsets.items():
        shared[split] += sum(image_id in predicted for image_id in some)
        sizes[split] += len(some)
    most = max(shared.values(), default=0)
    # Rows whose split nothing tells are never left out.
    splits = {one for one, n in shared.items() if n == most or 2 * n > sizes[one] or one is None}
    tracks = {key: own for (one, own), some in subsets.items() if one in splits for key in some}
    present = set(tracks.values())
    touched = {tracks[image_id] for image_id in predicted if image_id in tracks}
    wanted = set(tracks_chosen(track)) if track else touched or present
    if absent := wanted - present:
        raise ClefkitError(
            f"{source} has no {absent.pop()} track for this file. Leave out --track."
        )
    return Selection(
        ids={image_id: tracks[image_id] for image_id in ids if tracks.get(image_id) in wanted},
        split=splits.pop() if len(splits) == 1 < len(sizes) else None,
        other_track={image_id for image_id, own in tracks.items() if own not in wanted},
    )
