"""Keeps the images that a run was fitted or tuned on out of its scores."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from clefkit.api import ImageFile
from clefkit.data.ids import first_few
from clefkit.errors import ClefkitError, UnavailableError
from clefkit.scoring.measure import Gold
from clefkit.scoring.prediction_file import PredictionFile
from clefkit.store.runs import SUBMISSION_TABLE, SUBMISSION_ZIP, Run
from clefkit.store.seen_images import SeenImages, short_digest


def source_run(file: PredictionFile) -> Run | None:
    """Return the run that wrote the file, for whichever split."""
    is_submission = file.table.path.name in (SUBMISSION_TABLE, SUBMISSION_ZIP)
    return file.run if is_submission else file.valid_run


def fitted_on(file: PredictionFile, gold: Gold) -> list[str]:
    """Return the IDs in `gold` whose predictions come from models that had seen the image."""
    if not (run := source_run(file)):
        return []
    seen = SeenImages.read(run.folder)
    if ids := [image_id for image_id in gold.labels if image_id in seen.ids]:
        # Where each split counts its images from 1, a training image may only have the same ID.
        with suppress(UnavailableError):
            fit = seen.of_first_fit() if file.valid_run else seen
            known = fit.trained | fit.tuned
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
