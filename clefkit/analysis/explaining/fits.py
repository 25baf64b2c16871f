"""Chooses the models that explain each image, as a run with a final fit has two sets of them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from clefkit.analysis.explaining.known_images import KnownImage
from clefkit.analysis.explaining.results import Fit
from clefkit.analysis.explaining.run_data import RunData
from clefkit.pipeline.stages.chain import Predictor
from clefkit.pipeline.stored_run import StoredRun
from clefkit.store.seen_images import short_digest


@dataclass(frozen=True)
class FittedRun:
    name: Fit
    predictor: Predictor
    trained: frozenset[str]
    """The short digests of the images that it was trained on."""


def by_fit(data: RunData, images: Sequence[KnownImage]) -> list[tuple[FittedRun, list[KnownImage]]]:
    """Give tune and valid to the first fit, whose predictions were scored, if the run keeps it."""
    stored, seen = StoredRun(data.run.folder, data.predictor.cache), data.seen_images
    upload = FittedRun("final" if stored.has_final_fit else "only", data.predictor, seen.trained)

    def is_held_out(known: KnownImage) -> bool:
        if known.split is None:  # The data may have gone.
            return short_digest(known.image) in seen.final
        return known.split in ("tune", "valid")

    held_out = list(filter(is_held_out, images))
    if not (stored.has_final_fit and held_out and (first := stored.first_fit())):
        return [(upload, list(images))]
    predictor = replace(data.predictor, chain=first.chain)
    groups = [(FittedRun("first", predictor, first.seen_images.trained), held_out)]
    others = [known for known in images if not is_held_out(known)]
    return [*groups, (upload, others)] if others else groups
