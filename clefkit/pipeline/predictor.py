"""Runs a chain, and repairs its predictions so that they are a valid submission."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from clefkit.api import Edition, ImageFile
from clefkit.api.records import Label
from clefkit.data.ids import first_few
from clefkit.data.tables.writer import as_written
from clefkit.errors import ClefkitError
from clefkit.pipeline.stages.chain import Chain
from clefkit.pipeline.stages.stage import Output, Stage
from clefkit.store.steps import StepCache

Labels = dict[str, Label]

_FEW = 2
"""So many empty captions are filled in, whatever their share."""


@dataclass(frozen=True)
class Predictor:
    chain: Chain
    baseline: Stage[Any] | None
    edition: Edition
    cache: StepCache

    @property
    def stages(self) -> list[Stage[Any]]:
        """The chain's stages, then the baseline."""
        return [*self.chain.stages, *([self.baseline] if self.baseline else [])]

    @property
    def last(self) -> str:
        """The label of the stage whose predictions are the run's."""
        return self.chain.stages[-1].label

    def predict(self, images: Sequence[ImageFile], split: str) -> dict[str, Labels]:
        """Return each stage's predictions by image ID, under the stage's label."""
        readable = [image for image in images if image.digest]
        fallback = _by_id(self.baseline.predict(images, [])) if self.baseline else {}
        raw: list[Labels] = [{} for _ in self.chain.stages]
        if readable:
            raw = [_by_id(output) for output in self.chain.predict(readable)]
        self._refuse_mostly_empty(raw[-1], split)
        self._warn_of_repairs(raw[-1], images, split)
        return {
            stage.label: self._repaired(labels, images, fallback)
            for stage, labels in zip(self.stages, [*raw, fallback], strict=False)
        }

    def _repaired(self, labels: Labels, images: Sequence[ImageFile], fallback: Labels) -> Labels:
        form = self.edition.submission
        rows = {}
        for image in images:
            label = labels.get(image.id, "")
            if label == "":
                label = fallback.get(image.id, "")
            if label == "":
                raise ClefkitError(
                    f"{image.id} has no prediction, and edition {self.edition.name} has no "
                    "baseline for this task to fill in."
                )
            rows[image.id] = (
                as_written(label, form) if isinstance(label, str) else label[: form.max_concepts]
            )
        return rows

    def _refuse_mostly_empty(self, labels: Labels, split: str) -> None:
        """Raise if filling in the empty captions would make the result mostly the baseline's."""
        empty = [image_id for image_id, label in labels.items() if label == ""]
        if len(empty) > max(_FEW, len(labels) / 2):
            raise ClefkitError(
                f"{self.last} gave an empty caption for {len(empty):,} of the {len(labels):,} "
                f"{split} images: {first_few(empty)}. Mend it, or use another captioner."
            )

    def _warn_of_repairs(self, labels: Labels, images: Sequence[ImageFile], split: str) -> None:
        limit = self.edition.submission.max_concepts
        repairs = {
            "cannot be read, and get the baseline's prediction": [
                image.id for image in images if not image.digest
            ],
            "got an empty caption, and get the baseline's instead": [
                image_id for image_id, label in labels.items() if label == ""
            ],
            f"got more than {limit} concepts, and keep the surest {limit}": [
                image_id
                for image_id, label in labels.items()
                if not isinstance(label, str) and len(label) > limit
            ],
        }
        for what, ids in repairs.items():
            if ids:
                self.cache.reporter.warn(
                    f"{len(ids):,} of the {split} images {what}: {first_few(ids)}."
                )


def _by_id(output: Output) -> Labels:
    predictions = output.predictions
    return dict(zip((image.id for image in predictions.images), predictions.labels, strict=True))
