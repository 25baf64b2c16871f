"""Finds the gold labels for a prediction file, and the images for the metrics that need them.

`unseen_part` then keeps the images that the file's run was fitted or tuned on out of its scores.
"""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

from clefkit.api import ImageFile
from clefkit.data.dataset import Inspection
from clefkit.data.discovery.candidates import resolve_keeping_name
from clefkit.data.discovery.folder import DataFolder
from clefkit.data.discovery.listing import holds_images
from clefkit.data.discovery.names import TRACKS, manual_table_beside
from clefkit.data.discovery.rows import divide_ids
from clefkit.data.discovery.sources import missing_data_error
from clefkit.data.discovery.table_file import TableFile
from clefkit.data.ids import first_few
from clefkit.data.tables.reader import usable_as_gold
from clefkit.errors import ClefkitError, UnavailableError
from clefkit.scoring.measure import Gold
from clefkit.scoring.prediction_file import PredictionFile, Split, select_rows
from clefkit.store.runs import (
    SUBMISSION_TABLE,
    SUBMISSION_ZIP,
    VALID_PREDICTIONS,
    PathLike,
    Run,
    data_folder_of,
)
from clefkit.store.seen_images import SeenImages, short_digest
from clefkit.tasks import TASKS

_REMEDY = "Pass --gold FILE or --data DIR."


def find_gold(
    file: PredictionFile, gold: PathLike | None, manual_gold: PathLike | None, data: PathLike | None
) -> Gold:
    """Read `gold`, a table or a data folder. Without it, look in `file.data(data)`."""
    path = Path(gold).expanduser() if gold else None
    manual = file.open_table(Path(manual_gold).expanduser()) if manual_gold else None
    uses_manual = not TASKS[file.table.task].label_is_text
    if path is None or holds_images(path, file.cache):
        stated = file.on_split(file.open_data(resolve_keeping_name(path))) if path else None
        folder = stated or file.data(data)
        found = _from_folder(file, folder, with_manual=uses_manual and not manual)
    else:
        found = _from_table(file, file.open_table(path), data)
        if not manual and (beside := manual_table_beside(path)).is_file():
            manual = file.open_table(beside)
    if manual is None:
        return found
    labels = usable_as_gold(manual.read("concepts"), file.reporter).labels if uses_manual else None
    return replace(found, manual=labels, files=[*found.files, manual.path])


def _from_table(file: PredictionFile, gold: TableFile, data: PathLike | None) -> Gold:
    table, predicted = usable_as_gold(gold.read(file.table.task), file.reporter), file.table.labels
    no_overlap, is_tune = table.labels.keys().isdisjoint(predicted), file.split == "tune"
    if is_tune and table.labels.keys().isdisjoint(_tune_ids(file)):
        raise _no_tune_error(file, gold.path)
    if no_overlap and all(split == "test" for split, _ in divide_ids(predicted)):
        raise _test_split_error(file)
    chosen = select_rows(gold, table, _tune_ids(file) if is_tune else predicted, file.track)
    if is_tune:
        _refuse_unknown(file, table.labels, gold.path)
        tune = {key: track for key, track in chosen.ids.items() if key in predicted}
        if gold.split == "train" and not file.scored_run and 2 * len(tune) > len(chosen.ids):
            raise _most_of_train_error(file)
        chosen = replace(chosen, ids=tune, split="tune")
    if len(chosen.ids) < len(table.labels):
        file.reporter.note(
            f"Scoring against {len(chosen.ids):,} of the {len(table.labels):,} rows of "
            f"{gold.path}: those of {chosen}."
        )
    return Gold(
        labels={image_id: table.labels[image_id] for image_id in chosen.ids},
        images=cache(lambda: _images(file, file.data(data), list(chosen.ids))),
        names=cache(lambda: folder.concept_names() if (folder := file.data(data)) else {}),
        files=[gold.path],
        tracks=chosen.ids,
        other_track=chosen.other_track,
    )


def _from_folder(file: PredictionFile, folder: DataFolder | None, with_manual: bool) -> Gold:
    path, task = file.table.path, file.table.task
    remedy = _REMEDY
    if file.run and not data_folder_of(file.run).is_dir():
        remedy = f"The run's data is no longer at {data_folder_of(file.run)}. {_REMEDY}"
    if folder is None:
        raise ClefkitError(f"No gold labels were found for {path}. {remedy}")
    split = file.split_in(folder)
    if file.track and not split and replace(file, track=None).split_in(folder):
        raise ClefkitError(f"{path} has no row of the {file.track} track.")
    if file.split == "tune" and folder.rows("train"):
        _check_tune(file, folder, split)
    if split and split.name == "test":
        raise _test_split_error(file)
    for doubt in (split.folder if split else folder).doubts:
        file.reporter.warn(doubt)
    if not split or not (tables := split.folder.rows(split.name)):
        raise missing_data_error(folder, f"gold {task} for the IDs of {path}", remedy)
    found = split.folder
    for rows in tables:
        if rows.file.local.samefile(path) and not (found.files or found.in_layout(path.resolve())):
            raise ClefkitError(
                f"The only labels for the IDs of {path} are that file itself. Pass --gold FILE."
            )
    manual = found.rows(split.name, "manual_concepts") if with_manual else []
    for doubt in found.doubts:
        file.reporter.warn(doubt)
    others = [track for track in TRACKS if file.track and track not in found.tracks]
    return Gold(
        labels=found.labels(split.name),
        manual=found.labels(split.name, "manual_concepts") if manual else None,
        images=cache(lambda: _images(file, found, list(split.ids))),
        names=cache(found.concept_names),
        files=[rows.file.path for rows in (*tables, *manual)],
        tracks=split.ids,
        other_track={key for track in others for key in replace(found, track=track).ids(split.name)}
        - split.ids.keys(),
    )


def _tune_ids(file: PredictionFile) -> Collection[str]:
    """Return the IDs of a run's own file, or those of another that do not say valid or test."""
    if file.scored_run:
        return file.table.labels
    subsets = divide_ids(file.table.labels).items()
    return {key for (split, _), ids in subsets if split not in ("valid", "test") for key in ids}


def _check_tune(file: PredictionFile, folder: DataFolder, split: Split | None) -> None:
    """Refuse a file whose rows of the training set cannot be a tune split, or are not its run's."""
    if split is None:
        raise _no_tune_error(file, folder.root)
    if len(split.ids) < len(file.table.labels):
        is_whole = file.scored_run and not file.track
        known = () if is_whole else file.ids_in(folder.root)
        _refuse_unknown(file, {*known, *split.ids}, folder.root)
    if file.scored_run:
        return
    if 2 * len(split.ids) > len(split.folder.ids("train")):
        raise _most_of_train_error(file)
    file.reporter.note(
        f"Tune is taken to be the {len(split.ids):,} training images in {file.table.path}."
    )


def _refuse_unknown(file: PredictionFile, known: Collection[str], labels: Path) -> None:
    """Refuse a damaged ID, which would else be dropped like a row of another split."""
    if unknown := sorted(key for key in _tune_ids(file) if key not in known):
        raise ClefkitError(
            f"{file.table.path} has IDs that {labels} does not: {first_few(unknown)}. Correct "
            "them, or give the data that has them as --data DIR."
        )


def _most_of_train_error(file: PredictionFile) -> ClefkitError:
    return ClefkitError(
        f"{file.table.path} has rows for most of the training set, and does not say which are "
        "tune's. Compare it with a run, or keep the rows that `clefkit data split` lists."
    )


def _no_tune_error(file: PredictionFile, labels: Path) -> ClefkitError:
    return ClefkitError(
        f"{file.table.path} has no row for a training image of {labels}, so none for tune. "
        "`clefkit data split` lists tune's IDs."
    )


def _test_split_error(file: PredictionFile) -> ClefkitError:
    return ClefkitError(
        f"{file.table.path} is about the test split, whose labels are not public. Score "
        f"the run's {VALID_PREDICTIONS} instead, or pass --gold FILE with those labels."
    )


def _images(
    file: PredictionFile, data: DataFolder | None, ids: Sequence[str]
) -> Sequence[ImageFile]:
    split = file.split_in(data) if data else None
    if not (split and (found := split.folder.images(split.name)).folders):
        raise UnavailableError("It needs the images, which were not found. Pass --data DIR.")
    inspection = Inspection(file.cache.root, file.reporter)
    images = inspection.images(ids, found.paths(ids), found.folder_paths[0])
    if faults := inspection.faults + inspection.bad_images:
        raise UnavailableError(f"It needs every image, but {len(faults):,} fail: {faults[0]}.")
    return images


def source_run(file: PredictionFile) -> Run | None:
    """Return the run that wrote the file, for whichever split."""
    is_submission = file.table.path.name in (SUBMISSION_TABLE, SUBMISSION_ZIP)
    return file.run if is_submission else file.scored_run


def fitted_on(file: PredictionFile, gold: Gold) -> list[str]:
    """Return the IDs in `gold` whose predictions come from models that had seen the image."""
    if not (run := source_run(file)):
        return []
    if file.split == "tune" and run.manifest.checked_for_leaks:
        return []
    seen = SeenImages.read(run.folder)
    if ids := [image_id for image_id in gold.labels if image_id in seen.ids]:
        # Where each split counts its images from 1, a training image may only have the same ID.
        with suppress(UnavailableError):
            fit = seen.of_first_fit() if file.scored_run else seen
            known = fit.trained if file.split == "tune" else fit.trained | fit.tuned
            same = {image.id for image in gold.images() if short_digest(image) in known}
            return [image_id for image_id in ids if image_id in same]
    return ids


def unseen_part(gold: Gold, files: Mapping[str, PredictionFile]) -> Gold:
    """Return `gold` without the images that any of the named files' runs had seen."""
    seen: set[str] = set()
    for name, file in files.items():
        if not (ids := fitted_on(file, gold)):
            continue
        seen.update(ids)
        if len(seen) == len(gold.labels):
            raise ClefkitError(
                f"'{name}' was fitted or tuned on {len(ids):,} of the {len(seen):,} images, so "
                "none is left to score. Build it again from its recipe, which holds them out."
            )
        file.reporter.note(
            f"The scores leave out the {len(ids):,} images that '{name}' was fitted or tuned on: "
            f"{first_few(ids)}."
        )
    return _without(gold, seen) if seen else gold


def _without(gold: Gold, ids: Collection[str]) -> Gold:
    def images() -> Sequence[ImageFile]:
        return [image for image in gold.images() if image.id not in ids]

    labels = {key: label for key, label in gold.labels.items() if key not in ids}
    tracks = {key: track for key, track in gold.tracks.items() if key not in ids}
    return replace(gold, labels=labels, images=images, tracks=tracks)
