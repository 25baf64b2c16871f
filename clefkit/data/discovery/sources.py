"""Says which files became which split, and what is missing."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path

from clefkit.api import Task
from clefkit.data.discovery.folder import DataFolder
from clefkit.data.discovery.names import SPLITS, TRACKS
from clefkit.data.discovery.table_file import Kind
from clefkit.data.tables.findings import bullets
from clefkit.errors import ClefkitError
from clefkit.store.manifest import DataSource

_NAMING = "Files of any name and place can be given in clefkit.toml, under [files]."


def sources_of(folder: DataFolder, manual_splits: Sequence[str] = ("valid",)) -> list[DataSource]:
    found = []

    def add(split: str | None, content: str, path: Path, count: int | None = None) -> None:
        shown = folder.listing.short(path).as_posix()
        found.append(DataSource(split=split, content=content, path=shown, count=count))

    for split in SPLITS:
        images = folder.images(split)
        if split != "test" and not folder.rows(split):
            continue
        for one in images.lists:
            add(split, "IDs" if split == "test" else folder.task, one.file.path, len(one.tracks))
        manual = folder.task == "concepts" and split in manual_splits
        for rows in folder.rows(split, "manual_concepts") if manual else ():
            add(split, "manual concepts", rows.file.path, len(rows.tracks))
        folders = Counter(images.folders[one] for one in images.ids if one in images.folders)
        for directory, count in folders.items():
            add(split, "images", directory.path, count)
    lookups: list[Kind] = ["concept_names"] if folder.task == "concepts" else []
    for kind in [*lookups, "attribution"]:
        for file in folder.tables_of(kind):
            add(None, kind.replace("_", " "), file.path)
    return found


def as_lines(sources: Sequence[DataSource]) -> list[str]:
    """Return a line for each split, and one for each other kind of file."""
    lines: dict[str, dict[str, list[str]]] = {}
    for one in sources:
        counted = one.path if one.count is None else f"{one.path} ({one.count:,})"
        title, content = (one.split, f"{one.content} from ") if one.split else (one.content, "")
        lines.setdefault(title, {}).setdefault(content, []).append(counted)
    return [
        f"{title}: " + "; ".join(content + _some(paths) for content, paths in contents.items())
        for title, contents in lines.items()
    ]


def other_track_note(folder: DataFolder) -> str | None:
    for track in TRACKS:
        if track not in folder.tracks and folder.has_track(track):
            tested = " to train on" if folder.tests_on_both else ""
            return (
                f"This uses the {folder.tracks[0]} track{tested}. The data also has the {track} "
                f"one: pass --track {track} or --track both."
            )
    return None


def require_track(folder: DataFolder) -> None:
    for track in folder.tracks if folder.track else ():
        if not folder.has_track(track) and replace(folder, track=None).rows("train"):
            raise lacking(folder, f"{track} track of {folder.task}", "Leave out --track.")


def require_training_files(folder: DataFolder) -> None:
    require_track(folder)
    if not folder.rows("train"):
        raise lacking(folder, f"training {folder.task}", expected_tables(folder, [folder.task]))
    for train, valid in product(folder.rows("train"), folder.rows("valid")):
        if train.file.path == valid.file.path and train.tracks.keys() & valid.tracks:
            raise ClefkitError(
                f"{train.file.path} would give the same rows to train and to valid. Name a table "
                f"that pools them under [files] as {folder.task}, with no split before it."
            )
    for split in ("train", "valid"):
        if any(rows.tracks for rows in folder.rows(split)) and not folder.images(split).folders:
            images = folder.images(split)
            first = next(iter(images.ids))
            hint = f"No image is named like an ID of {images.listed_in}, such as {first}."
            raise lacking(folder, f"{split} images", hint)


def expected_tables(folder: DataFolder, tasks: Sequence[Task]) -> str:
    named = ", ".join(one for task in tasks for one in folder.layout.patterns(task, "train"))
    return (
        f"Looked at every depth, also inside zips, for a table such as {named or 'concepts.csv'}."
    )


def lacking(folder: DataFolder, what: str, hint: str) -> ClefkitError:
    seen = folder.listing.describe()
    listed = f"Seen there:{bullets(seen)}" if seen else "It holds no tables and no images."
    return ClefkitError(f"{folder.root} has no {what}. {hint} {listed}\n{_NAMING}")


def _some(paths: Sequence[str], shown: int = 3) -> str:
    more = [f"{len(paths) - shown:,} more"] if len(paths) > shown else []
    return " and ".join([*paths[:shown], *more])
