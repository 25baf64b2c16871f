"""The baseline captioner: the same caption for every image."""

import json
import random
from collections.abc import Iterable, Sequence
from itertools import repeat
from pathlib import Path
from statistics import fmean

from pydantic import Field

from clefkit.api import Captioner, ClefkitError, Context, Evaluation, ImageFile, TrainingData

_CAPTION = "caption.json"


class Constant(Captioner):
    """Gives every image the one training caption that scores best against the others."""

    name = "constant"

    metric: str = "rouge1"
    """The SPEC of the metric by which the caption is chosen."""
    sample: int = Field(default=500, ge=2, le=1_000_000)
    """How many training captions to sample as candidates. Each is scored against the others."""

    def metrics(self) -> list[str]:
        return [self.metric]

    def stores_captions(self) -> bool:
        return True

    def prepare(self, context: Context) -> None:
        metric = context.metric(self.metric)
        if metric.task != "captions" or metric.needs_images:
            raise ClefkitError(f"The metric '{metric.name}' does not compare two captions.")

    def fit(self, data: TrainingData, folder: Path, context: Context) -> None:
        captions = [example.caption for example in data.train if example.caption.strip()]
        if len(captions) < 2:
            raise ClefkitError("Fewer than two training images have a caption.")
        pool = random.Random(self.seed).sample(captions, min(self.sample, len(captions)))
        score = context.metric(self.metric).checked_judge(captions, context)
        ids = [str(number) for number in range(len(pool) - 1)]

        def mean_score(at: int) -> float:
            others = pool[:at] + pool[at + 1 :]
            same = [pool[at]] * len(ids)
            values = score(Evaluation(ids=ids, predicted=same, gold=others, names=data.names))
            return fmean(value or 0 for value in values)

        (folder / _CAPTION).write_text(json.dumps(pool[max(range(len(pool)), key=mean_score)]))

    def caption(self, images: Sequence[ImageFile], folder: Path, context: Context) -> Iterable[str]:
        return repeat(json.loads((folder / _CAPTION).read_text()), len(images))
