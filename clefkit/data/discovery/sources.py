"""Reports which files became which split, what is missing, and what looks wrong."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path

from clefkit.api import Task
from clefkit.data.discovery import names
from clefkit.data.discovery.folder import DataFolder
from clefkit.data.discovery.images import ids_of
from clefkit.data.discovery.names import SPLITS, TRACKS
from clefkit.data.ids import first_few
from clefkit.data.tables.findings import bullets
from clefkit.data.tables.reader import list_doubts
from clefkit.errors import ClefkitError
from clefkit.store.manifest import DataSource
from clefkit.tasks import TASKS

_FILES_HINT = "Files of any name and place can be given in clefkit.toml, under [files]."


def sources_of(folder: DataFolder, manual_splits: Sequence[str] = ("valid",)) -> list[DataSource]:
    """Return each table and image folder in use, with its split and count."""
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
        folders = Counter(images.folders[key] for key in images.ids if key in images.folders)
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
    """Raise if the user asked for a track that the data lacks."""
    for track in folder.tracks if folder.track else ():
        if not folder.has_track(track) and replace(folder, track=None).rows("train"):
            raise missing_data_error(
                folder, f"{track} track of {folder.task}", "Leave out --track."
            )


def require_training_files(folder: DataFolder) -> None:
    """Raise unless there is a training table, and each table of labels has images."""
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
    named = ", ".join(
        pattern for task in tasks for pattern in folder.candidates.patterns(task, "train")
    )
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


def doubts_of(folder: DataFolder) -> list[str]:
    """Return the warnings about skipped files, unused tables, tracks and lost test IDs."""
    labelled = ids_of(folder.rows("train"), folder.rows("valid"))
    lists = folder.images("test").lists
    found = [
        *_passed_over(folder),
        *(doubt for rows in lists if rows.kind == "ids" for doubt in list_doubts(rows.table)),
        *_unused_tables(folder, labelled),
        *_missing_tracks(folder),
        *_missing_test_ids(folder, labelled),
    ]
    return list(dict.fromkeys([*folder.doubts, *found]))


def _passed_over(folder: DataFolder) -> Iterator[str]:
    """Name a skipped file if a split is missing, it is unreadable, or its path names a split."""
    listing, complete = folder.listing, folder.rows("valid") and folder.images("test").ids
    for path, why in listing.passed_over.items():
        if not complete or path in listing.unreadable or names.split_in(*listing.short(path).parts):
            yield why


def _unused_tables(folder: DataFolder, labelled: Collection[str]) -> Iterator[str]:
    """Name the tables that a layout's table overrides: they may be a whole other download."""
    used = {rows.file.path for split in ("train", "valid") for rows in folder.rows(split)}
    if folder.files or folder.track or not folder.candidates.layout_tables(folder.task, "train"):
        return
    for file in folder.listing.tables:
        has_labels = folder.task in file.kinds and names.is_standard(file.stem)
        if not has_labels or file.path in used or file.is_synthetic:
            continue
        if others := [key for key in file.read(folder.task).labels if key not in labelled]:
            yield (
                f"{file.path} is not used, though it labels {len(others):,} other images, such as "
                f"{others[0]}. To use it, name it in clefkit.toml, under [files] as {folder.task}."
            )


def _missing_tracks(folder: DataFolder) -> Iterator[str]:
    for split in SPLITS if folder.track == "both" else ():
        if len(present := set(folder.images(split).ids.values())) == 1:
            yield f"The {split} split has only the {present.pop()} track."


def _missing_test_ids(folder: DataFolder, labelled: Collection[str]) -> Iterator[str]:
    """Name gaps in the test IDs' numbers. With no list, nothing else reveals a missing image."""
    test, groups = folder.images("test"), names.by_prefix(labelled)
    if test.lists or not groups or len(groups) > names.MOST_ID_PREFIXES:
        return
    data_sets = set(map(names.data_set_of, groups))
    consecutive = all(
        names.split_in(prefix) and not _gaps(prefix, groups[prefix]) for prefix in groups
    )
    gaps = [
        gap
        for prefix, ids in names.by_prefix(test.ids).items()
        if consecutive and names.data_set_of(prefix) in data_sets
        for gap in _gaps(prefix, ids)
    ]
    if gaps:
        yield (
            "The numbers in the test IDs have gaps, and those in the training IDs do not. "
            f"The submission has no row for {first_few(gaps)}."
        )


def _gaps(prefix: str, ids: Collection[str]) -> list[str]:
    """Return the IDs that are missing between the lowest number and the highest."""
    numbers = {int(digits) for key in ids if (digits := key[len(prefix) :][:9])}
    if not numbers or max(numbers) - min(numbers) > 10 * len(numbers):
        return [f"many after {min(ids)}"] if numbers else []
    width = min(map(len, ids)) - len(prefix)
    return [f"{prefix}{n:0{width}}" for n in range(min(numbers), max(numbers)) if n not in numbers]
