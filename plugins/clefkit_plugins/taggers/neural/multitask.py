"""The two heads of the `multitask` tagger, and the rule that balances their losses."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from clefkit.api import Context, ImageFile, TrainingData
from clefkit_plugins.taggers.neural.heads import Head, base_rates, concept_loss, feed_forward
from clefkit_plugins.taggers.neural.training import fit_head, load_head, save_head, score_with

if TYPE_CHECKING:
    from clefkit_plugins.taggers.neural.modality_plugins import Multitask

_LEAST_WEIGHT = 0.01


class Losses(NamedTuple):
    modality: float
    rest: float


def adapt_weight(weight: float, before: Losses, after: Losses, step: float) -> float:
    """Move the modality head's weight towards the head whose loss fared worse in the last epoch.

    That is the direction in each of the paper's cases, whichever way the total went. Changes count
    relative to the loss, as the two differ in scale.
    """
    modality, rest = ((new - old) / max(old, 1e-12) for old, new in zip(before, after, strict=True))
    if modality > 0 and rest > 0:
        step /= 2  # Here the paper adjusts "slightly".
    moved = weight * (1 + step * float(np.sign(modality - rest)))
    # Neither head may stop learning.
    return min(max(moved, min(weight, _LEAST_WEIGHT)), max(weight, 1 - _LEAST_WEIGHT))


class TwoHeads(Head):
    modality_columns: Tensor
    other_columns: Tensor
    weight: Tensor
    """The modality head's share of the training loss."""
    weights_used: Tensor
    """That share in each epoch so far."""
    loss_sums: Tensor
    """Each head's training loss, summed over each epoch so far."""
    running_sums: Tensor

    def __init__(
        self, options: Multitask, features: int, concepts: int, modality_columns: Sequence[int]
    ) -> None:
        super().__init__(options, features)
        self.options = options
        others = [column for column in range(concepts) if column not in modality_columns]
        self.register_buffer("modality_columns", torch.tensor(modality_columns))
        self.register_buffer("other_columns", torch.tensor(others, dtype=torch.int64))
        self.register_buffer("weight", torch.tensor(options.modality_weight))
        self.register_buffer("weights_used", torch.zeros(options.epochs))
        self.register_buffer("loss_sums", torch.zeros(options.epochs, 2))
        self.register_buffer("running_sums", torch.zeros(2))
        self.modality = nn.Sequential(*feed_forward(options, features, len(modality_columns) + 1))
        self.rest = nn.Sequential(*feed_forward(options, features, len(others)))

    @torch.no_grad()
    def start_at_base_rates(self, targets: NDArray[np.bool_]) -> None:
        self.rest.get_parameter("1.bias").copy_(base_rates(targets)[self.other_columns].logit())

    def loss(self, pooled: Tensor, targets: Tensor) -> Tensor:
        inputs = self.standardised(pooled)
        classes = modality_shares(targets[:, self.modality_columns])
        modality = functional.cross_entropy(self.modality(inputs).float(), classes)
        rest = concept_loss(self.options, self.rest(inputs), targets[:, self.other_columns])
        if self.training:
            self.running_sums += torch.stack([modality, rest]).detach() * len(pooled)
        # Under a moving weight, the tune losses of two epochs could not be compared.
        weight = self.weight if self.training else self.options.modality_weight
        return weight * modality + (1 - weight) * rest

    def probabilities(self, pooled: Tensor) -> Tensor:
        inputs = self.standardised(pooled)
        found = torch.cat(
            [self.modality(inputs).softmax(1)[:, :-1], self.rest(inputs).sigmoid()], dim=1
        )
        return found[:, torch.cat([self.modality_columns, self.other_columns]).argsort()]

    def after_epoch(self, epoch: int) -> None:
        # Training losses, which a final fit without a tune split also has.
        self.weights_used[epoch - 1], self.loss_sums[epoch - 1] = self.weight, self.running_sums
        self.running_sums.zero_()
        if epoch > 1:
            before, after = (Losses(*row) for row in self.loss_sums[epoch - 2 : epoch].tolist())
            step = self.options.weight_step
            self.weight.fill_(adapt_weight(self.weight.item(), before, after, step))


def modality_shares(present: Tensor) -> Tensor:
    """Return the softmax's target, with "none" last. Several modalities share it equally."""
    classes = torch.cat([present, ~present.any(1, keepdim=True)], dim=1).float()
    return classes / classes.sum(1, keepdim=True)


def fit(
    options: Multitask, columns: Sequence[int], data: TrainingData, folder: Path, context: Context
) -> None:
    def make(features: int) -> TwoHeads:
        return TwoHeads(options, features, len(data.concepts), columns)

    head = fit_head(options, make, data, folder, context)
    # The best epoch's weights were kept before its `after_epoch`.
    used = [*head.weights_used[head.weights_used > 0].tolist(), head.weight.item()]
    context.record(modality_weights=[round(weight, 6) for weight in used])
    save_head(head, folder)


def score(
    options: Multitask, images: Sequence[ImageFile], folder: Path, context: Context
) -> Iterator[NDArray[np.float32]]:
    def make(weights: dict[str, Tensor]) -> TwoHeads:
        columns = weights["modality_columns"].tolist()
        concepts = len(columns) + len(weights["other_columns"])
        return TwoHeads(options, len(weights["centre"]), concepts, columns)

    return score_with(options, load_head(make, folder), images, folder, context)
