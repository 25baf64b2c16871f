"""Finds the gold labels for a prediction file, and the images for the metrics that need them."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from clefkit.api import ImageFile
from clefkit.data.discovery.folder import DataFolder
from clefkit.data.discovery.names import TRACKS
from clefkit.data.discovery.rows import divide_ids
from clefkit.data.discovery.sources import missing_data_error
from clefkit.data.discovery.stated import resolve_keeping_name
from clefkit.data.discovery.table_file import TableFile
from clefkit.data.tables.reader import usable_as_gold
from clefkit.errors import ClefkitError, UnavailableError
from clefkit.scoring.measure import Gold
from clefkit.scoring.prediction_file import PredictionFile
from clefkit.scoring.selection import holds_images, manual_table_beside, select_rows
from clefkit.store.runs import VALID_PREDICTIONS, PathLike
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
        folder = file.open_data(resolve_keeping_name(path)) if path else file.data(data)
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
    no_overlap = table.labels.keys().isdisjoint(predicted)
    if no_overlap and all(split == "test" for split, _ in divide_ids(predicted)):
        raise _test_split_error(file)
    chosen = select_rows(gold, table, predicted, file.track)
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
    if folder is None:
        moved = f" Its data is no longer at {file.run.data_folder}." if file.run else ""
        raise ClefkitError(f"No gold labels were found for {path}.{moved} {_REMEDY}")
    split = file.split_in(folder)
    if file.track and not split and replace(file, track=None).split_in(folder):
        raise ClefkitError(f"{path} has no row of the {file.track} track.")
    if split and split.name == "test":
        raise _test_split_error(file)
    for doubt in (split.folder if split else folder).doubts:
        file.reporter.warn(doubt)
    if not split or not (tables := split.folder.rows(split.name)):
        raise missing_data_error(folder, f"gold {task} for the IDs of {path}", _REMEDY)
    found = split.folder
    for rows in tables:
        if rows.file.local.samefile(path) and not (found.files or found.in_layout(path.resolve())):
            raise ClefkitError(
                f"The only labels for the IDs of {path} are that file itself. Pass --gold FILE."
            )
    manual = found.rows(split.name, "manual_concepts") if with_manual else []
    for doubt in found.doubts:
        file.reporter.warn(doubt)
    others = [one for one in TRACKS if file.track and one not in found.tracks]
    return Gold(
        labels=found.labels(split.name),
        manual=found.labels(split.name, "manual_concepts") if manual else None,
        images=cache(lambda: _images(file, found, list(split.ids))),
        names=cache(found.concept_names),
        files=[rows.file.path for rows in (*tables, *manual)],
        tracks=split.ids,
        other_track={key for one in others for key in replace(found, track=one).ids(split.name)}
        - split.ids.keys(),
    )


def _test_split_error(file: PredictionFile) -> ClefkitError:
    return ClefkitError(
        f"{file.table.path} is about the test split, whose labels are not public. Score "
        f"the run's {VALID_PREDICTIONS} instead, or pass --gold FILE with those labels."
    )


def _images(
    file: PredictionFile, data: DataFolder | None, ids: Sequence[str]
) -> Sequence[ImageFile]:
    from clefkit.data.dataset import Inspection  # Most scores need no images.

    split = file.split_in(data) if data else None
    if not (split and (found := split.folder.images(split.name)).folders):
        raise UnavailableError("It needs the images, which were not found. Pass --data DIR.")
    inspection = Inspection(file.cache.root, file.reporter)
    images = inspection.images(ids, found.paths(ids), found.folder_paths[0])
    if faults := inspection.faults + inspection.bad_images:
        raise UnavailableError(f"It needs every image, but {len(faults):,} fail: {faults[0]}.")
    return images
