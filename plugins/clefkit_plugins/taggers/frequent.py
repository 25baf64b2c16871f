"""The baseline that every tagger must beat."""

from collections.abc import Iterable, Sequence
from itertools import repeat
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from clefkit.api import Context, ImageFile, Tagger, TrainingData


class Frequent(Tagger):
    """Gives every image the most frequent concepts, scored by their frequency in training."""

    name = "frequent"

    def fit(self, data: TrainingData, folder: Path, context: Context) -> None:
        np.save(folder / "shares.npy", data.targets(data.train).mean(axis=0))

    def score(
        self, images: Sequence[ImageFile], folder: Path, context: Context
    ) -> Iterable[ArrayLike]:
        return repeat(np.load(folder / "shares.npy"), len(images))
