"""The head of the `cnn` tagger: a feed-forward network with a sigmoid for each concept."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from clefkit.api import Context, ImageFile, TrainingData
from clefkit_plugins.taggers.neural.heads import Head, base_rates, concept_loss, feed_forward
from clefkit_plugins.taggers.neural.training import fit_head, load_head, save_head, score_with

if TYPE_CHECKING:
    from clefkit_plugins.taggers.neural.plugins import Cnn


class Classifier(Head):
    def __init__(self, options: Cnn, features: int, concepts: int) -> None:
        super().__init__(options, features)
        self.options = options
        self.hidden, self.output = feed_forward(options, features, concepts)

    @torch.no_grad()
    def start_at_base_rates(self, targets: NDArray[np.bool_]) -> None:
        self.output.bias.copy_(base_rates(targets).logit())

    def loss(self, pooled: Tensor, targets: Tensor) -> Tensor:
        return concept_loss(self.options, self._logits(pooled), targets)

    def probabilities(self, pooled: Tensor) -> Tensor:
        return self._logits(pooled).sigmoid()

    def _logits(self, pooled: Tensor) -> Tensor:
        logits: Tensor = self.output(self.hidden(self.standardised(pooled)))
        return logits


def fit(options: Cnn, data: TrainingData, folder: Path, context: Context) -> None:
    def make(features: int) -> Classifier:
        return Classifier(options, features, len(data.concepts))

    save_head(fit_head(options, make, data, folder, context), folder)


def score(
    options: Cnn, images: Sequence[ImageFile], folder: Path, context: Context
) -> Iterator[NDArray[np.float32]]:
    def make(weights: dict[str, Tensor]) -> Classifier:
        return Classifier(options, len(weights["centre"]), len(weights["output.bias"]))

    return score_with(options, load_head(make, folder), images, folder, context)
