"""Opens gold tables and ID lists, and selects the split and tracks that predictions cover."""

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
    """The split of `ids`, if other splits were left out."""
    other_track: set[str]
    """The IDs that were left out because they belong to another track."""

    def __str__(self) -> str:
        tracks = set(self.ids.values())
        track = f"the {tracks.pop()} track" if len(tracks) == 1 else "both tracks"
        return f"{self.split} in {track}" if self.split else track


def holds_images(path: Path, cache: StepCache) -> bool:
    """True for a folder, a Parquet file or a zip with images; false for a table, zipped or not."""
    if path.is_dir() or (path.suffix.lower() == ".parquet" and path.is_file()):
        return True
    is_zip = path.suffix.lower() == ".zip"
    return is_zip and any(one.images for one in Listing(path, cache).directories_under(path))


def open_table(path: Path, cache: StepCache, encoding: str | None) -> TableFile:
    """Open a table on the disk, or by a path that leads through a zip."""
    in_zip = None if path.exists() else Listing(path.parent, cache, encoding=encoding).file(path)
    folder = Directory(path=path.parent, parts=path.absolute().parent.parts[-1:], names=[])
    return in_zip or TableFile(folder, path.name, encoding)


def manual_table_beside(gold: Path) -> Path:
    """Return where the manual concepts that go with a gold table would be."""
    return gold.parent / f"{gold.stem}_manual{gold.suffix}"


def select_rows(
    file: TableFile, table: Table, predicted: Collection[str], track: TrackChoice | None
) -> Selection:
    # A table named after the predictions' split is taken whole, whatever split its IDs name.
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
    """Select the split with the most predicted IDs, and any other that is over half predicted.

    Within those splits, keep `track` if given, or else each track that has a predicted ID.
    """
    shared: Counter[str | None] = Counter()
    sizes: Counter[str | None] = Counter()
    for (split, _), subset in subsets.items():
        shared[split] += sum(image_id in predicted for image_id in subset)
        sizes[split] += len(subset)
    most = max(shared.values(), default=0)
    # Rows of an unknown split are never left out.
    splits = {one for one, n in shared.items() if n == most or 2 * n > sizes[one] or one is None}
    tracks = {key: own for (one, own), some in subsets.items() if one in splits for key in some}
    present = set(tracks.values())
    covered = {tracks[image_id] for image_id in predicted if image_id in tracks}
    wanted = set(tracks_chosen(track)) if track else covered or present
    if absent := wanted - present:
        raise ClefkitError(
            f"{source} has no {absent.pop()} track for this file. Leave out --track."
        )
    return Selection(
        ids={image_id: tracks[image_id] for image_id in ids if tracks.get(image_id) in wanted},
        split=splits.pop() if len(splits) == 1 < len(sizes) else None,
        other_track={image_id for image_id, own in tracks.items() if own not in wanted},
    )
