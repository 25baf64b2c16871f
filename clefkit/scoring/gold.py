"""Finds the gold labels of a file, and the images for the metrics that look at them."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from clefkit.api import ImageFile
from clefkit.data.dataset import Inspection
from clefkit.data.discovery.folder import DataFolder
from clefkit.data.discovery.names import TRACKS
from clefkit.data.discovery.rows import divide_ids
from clefkit.data.discovery.sources import lacking
from clefkit.data.discovery.stated import resolved
from clefkit.data.discovery.table_file import TableFile
from clefkit.data.tables.reader import usable_as_gold
from clefkit.errors import ClefkitError, UnavailableError
from clefkit.scoring.measure import Gold
from clefkit.scoring.pooled import holds_images, open_table, select_rows
from clefkit.scoring.prediction_file import PredictionFile
from clefkit.store.runs import VALID_PREDICTIONS, PathLike


def find_gold(
    subject: PredictionFile,
    gold: PathLike | None,
    manual_gold: PathLike | None,
    data: PathLike | None,
) -> Gold:
    path = Path(gold).expanduser() if gold else None
    manual = (
        open_table(Path(manual_gold).expanduser(), subject.cache, subject.encoding)
        if manual_gold
        else None
    )
    if path is None:
        found = _in_folder(subject, subject.data(data), with_manual=not manual)
    elif holds_images(path, subject.cache):
        found = _in_folder(subject, subject.open_data(resolved(path)), with_manual=not manual)
    else:
        found = _in_table(subject, open_table(path, subject.cache, subject.encoding), data)
        beside = path.parent / f"{path.stem}_manual{path.suffix}"
        manual = manual or (
            open_table(beside, subject.cache, subject.encoding) if beside.is_file() else None
        )
    if manual is None:
        return found
    found = replace(found, files=[*found.files, manual.path])
    if subject.table.task != "concepts":
        return found
    return replace(
        found, manual=usable_as_gold(manual.read("concepts"), subject.cache.reporter).labels
    )


def _in_table(subject: PredictionFile, file: TableFile, data: PathLike | None) -> Gold:
    table = usable_as_gold(file.read(subject.table.task), subject.cache.reporter)
    if table.labels.keys().isdisjoint(predicted := subject.table.labels) and all(
        split == "test" for split, _ in divide_ids(predicted)
    ):
        raise _about_test(subject)
    chosen = select_rows(file, table, subject.table.labels, subject.track)
    if len(chosen.ids) < len(table.labels):
        subject.cache.reporter.note(
            f"Scoring against {len(chosen.ids):,} of the {len(table.labels):,} rows of "
            f"{file.path}: those of {chosen}."
        )
    return Gold(
        labels={image_id: table.labels[image_id] for image_id in chosen.ids},
        images=cache(lambda: _images(subject, subject.data(data), list(chosen.ids))),
        files=[file.path],
        tracks=chosen.ids,
        other_track=chosen.other_track,
    )


def _in_folder(subject: PredictionFile, folder: DataFolder | None, with_manual: bool) -> Gold:
    path, task = subject.table.path, subject.table.task
    if folder is None:
        moved = f" Its data is no longer at {subject.run.data_folder}." if subject.run else ""
        raise ClefkitError(
            f"No gold labels were found for {path}.{moved} Pass --gold FILE or --data DIR."
        )
    split = subject.split_in(folder)
    if subject.track and not split and replace(subject, track=None).split_in(folder):
        raise ClefkitError(f"{path} has no row of the {subject.track} track.")
    if split and split.name == "test":
        raise _about_test(subject)
    for doubt in (split.folder if split else folder).doubts:
        subject.cache.reporter.warn(doubt)
    if not split or not (tables := split.folder.rows(split.name)):
        raise lacking(
            folder, f"gold {task} for the IDs of {path}", "Pass --gold FILE or --data DIR."
        )
    found = split.folder
    for file in (rows.file for rows in tables):
        if file.local.samefile(path) and not (found.files or found.in_layout(path.resolve())):
            raise ClefkitError(
                f"The only labels for the IDs of {path} are that file itself. Pass --gold FILE."
            )
    manual = found.rows(split.name, "manual_concepts") if with_manual and task == "concepts" else []
    for doubt in found.doubts:
        subject.cache.reporter.warn(doubt)
    others = [one for one in TRACKS if subject.track and one not in found.tracks]
    return Gold(
        labels=found.labels(split.name),
        manual=found.labels(split.name, "manual_concepts") if manual else None,
        images=cache(lambda: _images(subject, found, list(split.ids))),
        files=[rows.file.path for rows in (*tables, *manual)],
        tracks=split.ids,
        other_track={key for one in others for key in replace(found, track=one).ids(split.name)}
        - split.ids.keys(),
    )


def _about_test(subject: PredictionFile) -> ClefkitError:
    return ClefkitError(
        f"{subject.table.path} is about the test split, whose labels the organisers keep. Score "
        f"the run's {VALID_PREDICTIONS} instead, or pass --gold FILE with those labels."
    )


def _images(
    subject: PredictionFile, data: DataFolder | None, ids: Sequence[str]
) -> Sequence[ImageFile]:
    split = subject.split_in(data) if data else None
    if not (split and (found := split.folder.images(split.name)).folders):
        raise UnavailableError("It needs the images, which were not found. Pass --data DIR.")
    inspection = Inspection(subject.cache.root, subject.cache.reporter)
    images = inspection.images(ids, found.paths(ids), found.places[0])
    if faults := inspection.faults + inspection.bad_images:
        raise UnavailableError(f"It needs every image, but {len(faults):,} fail: {faults[0]}.")
    return images
