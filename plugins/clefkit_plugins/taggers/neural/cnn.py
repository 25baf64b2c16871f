"""The `cnn` tagger: a feed-forward head with a sigmoid for each concept.

Kaliosis et al., AUEB NLP Group at ImageCLEFmedical Caption 2023, section 3.1.1 (CNN+FFNN).
"""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from clefkit.api import Concepts, Context, ImageFile, TrainingData
from clefkit.nn import InitModel, concept_loss
from clefkit_plugins.taggers.neural import training
from clefkit_plugins.taggers.neural.heads import Head, base_rates, feed_forward
from clefkit_plugins.taggers.neural.options import CnnOptions


class Classifier(Head):
    def __init__(self, options: CnnOptions, features: int, concepts: int) -> None:
        super().__init__(options, features)
        self.hidden, self.output = feed_forward(options, features, concepts)

    @torch.no_grad()
    def init_output_bias(self, targets: NDArray[np.bool_]) -> None:
        self.output.bias.copy_(base_rates(targets).logit())

    def loss(self, pooled: Tensor, targets: Tensor) -> Tensor:
        return concept_loss(self.options, self.logits(pooled), targets)

    def logits(self, pooled: Tensor) -> Tensor:
        logits: Tensor = self.output(self.hidden(self.standardised(pooled)))
        return logits

    def concept_rows(
        self, weights: Mapping[str, Tensor], concepts: Concepts
    ) -> Mapping[str, Sequence[str]]:
        return dict.fromkeys(("output.weight", "output.bias"), concepts)


def fit(
    options: CnnOptions,
    data: TrainingData,
    folder: Path,
    context: Context,
    start: InitModel | None = None,
) -> None:
    def make_head(features: int) -> Classifier:
        return Classifier(options, features, len(data.concepts))

    training.save_head(training.fit_head(options, make_head, data, folder, context, start), folder)


def load(options: CnnOptions, folder: Path) -> Classifier:
    def make_head(weights: dict[str, Tensor]) -> Classifier:
        return Classifier(options, len(weights["centre"]), len(weights["output.bias"]))

    return training.load_head(make_head, folder)


def score(
    options: CnnOptions, images: Sequence[ImageFile], folder: Path, context: Context
) -> Iterator[NDArray[np.float32]]:
    return training.score_images(load(options, folder), images, folder, context)
