"""Reports which files became which split, and raises the errors for missing ones."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path

from clefkit.api import Task
from clefkit.data.discovery.folder import DataFolder
from clefkit.data.discovery.names import SPLITS, TRACKS
from clefkit.data.tables.findings import bullets
from clefkit.errors import ClefkitError
from clefkit.store.manifest import DataSource
from clefkit.tasks import TASKS

_FILES_HINT = "Files of any name and place can be given in clefkit.toml, under [files]."


def sources_of(folder: DataFolder, manual_splits: Sequence[str] = ("valid",)) -> list[DataSource]:
    found = []

    def add(split: str | None, content: str, path: Path, count: int | None = None) -> None:
        shown = folder.listing.short(path).as_posix()
        found.append(DataSource(split=split, content=content, path=shown, count=count))

    for split in SPLITS:
        images = folder.images(split)
        if split != "test" and not folder.rows(split):
            continue
        content = "IDs" if split == "test" else folder.task
        for listed in images.lists:
            add(split, content, listed.file.path, len(listed.tracks))
        for rows in folder.manual_rows(split) if split in manual_splits else ():
            add(split, "manual concepts", rows.file.path, len(rows.tracks))
        folders = Counter(images.folders[one] for one in images.ids if one in images.folders)
        for directory, count in folders.items():
            add(split, "images", directory.path, count)
    for kind in ("concept_names", "attribution"):
        for file in folder.tables_of(kind) if kind in TASKS[folder.task].extra_tables else ():
            add(None, kind.replace("_", " "), file.path)
    return found


def as_lines(sources: Sequence[DataSource]) -> list[str]:
    """Return a line for each split, and one for each other kind of file."""
    lines: dict[str, dict[str, list[str]]] = {}
    for source in sources:
        counted = source.path if source.count is None else f"{source.path} ({source.count:,})"
        content = f"{source.content} from " if source.split else ""
        lines.setdefault(source.split or source.content, {}).setdefault(content, []).append(counted)
    return [
        f"{title}: " + "; ".join(content + _first_few(paths) for content, paths in contents.items())
        for title, contents in lines.items()
    ]


def other_track_note(folder: DataFolder) -> str | None:
    for track in TRACKS:
        if track not in folder.tracks and folder.has_track(track):
            purpose = " to train on" if folder.tests_on_both else ""
            return (
                f"This uses the {folder.tracks[0]} track{purpose}. The data also has the {track} "
                f"one: pass --track {track} or --track both."
            )
    return None


def require_track(folder: DataFolder) -> None:
    for track in folder.tracks if folder.track else ():
        if not folder.has_track(track) and replace(folder, track=None).rows("train"):
            raise missing_data_error(
                folder, f"{track} track of {folder.task}", "Leave out --track."
            )


def require_training_files(folder: DataFolder) -> None:
    require_track(folder)
    if not folder.rows("train"):
        raise missing_data_error(
            folder, f"training {folder.task}", expected_tables(folder, [folder.task])
        )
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
            raise missing_data_error(folder, f"{split} images", hint)


def expected_tables(folder: DataFolder, tasks: Sequence[Task]) -> str:
    named = ", ".join(one for task in tasks for one in folder.layout.patterns(task, "train"))
    return (
        f"Looked at every depth, also inside zips, for a table such as {named or 'concepts.csv'}."
    )


def missing_data_error(folder: DataFolder, what: str, hint: str) -> ClefkitError:
    """Return the error for a missing part of the data, with a list of what the folder holds."""
    seen = folder.listing.describe()
    listed = f"Seen there:{bullets(seen)}" if seen else "It holds no tables and no images."
    return ClefkitError(f"{folder.root} has no {what}. {hint} {listed}\n{_FILES_HINT}")


def _first_few(paths: Sequence[str], shown: int = 3) -> str:
    more = [f"{len(paths) - shown:,} more"] if len(paths) > shown else []
    return " and ".join([*paths[:shown], *more])
