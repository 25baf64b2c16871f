"""The head of `multitask`: its loss, and the rule that rebalances the two terms between epochs."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from clefkit.api import Concepts, Context, TrainingData
from clefkit.nn import Criterion, FeatureBatches, TaggerHead

_MIN_WEIGHT = 0.01


class MultitaskHead(TaggerHead):
    """`modality` gives the logits of a softmax, and `rest` those of the other concepts."""

    modality_columns: Tensor
    other_columns: Tensor
    weight: Tensor
    """The modality head's weight in the training loss."""
    weights_used: Tensor
    """That weight in each epoch so far."""
    loss_sums: Tensor
    """The summed training losses, of shape (epochs, 2 heads)."""
    running_sums: Tensor
    """The same sums for the current epoch."""
    per_fit = ("modality_columns", "other_columns", "weight", "loss_sums", "running_sums")

    def __init__(
        self,
        *,
        modality: nn.Sequential,
        rest: nn.Sequential,
        modality_columns: Sequence[int],
        other_columns: Sequence[int],
        weight: float,
        step: float,
        epochs: int,
    ) -> None:
        super().__init__()
        self.modality, self.rest = modality, rest
        self._first_weight, self._step = weight, step
        self.register_buffer("modality_columns", torch.tensor(modality_columns))
        self.register_buffer("other_columns", torch.tensor(other_columns, dtype=torch.int64))
        self.register_buffer("weight", torch.tensor(weight))
        self.register_buffer("weights_used", torch.zeros(epochs))
        self.register_buffer("loss_sums", torch.zeros(epochs, 2))
        self.register_buffer("running_sums", torch.zeros(2))

    def forward(self, features: Tensor) -> Tensor:
        classes = self.modality(features)
        itself = torch.eye(classes.shape[1], dtype=torch.bool, device=classes.device)
        others = classes[:, None].masked_fill(itself, -torch.inf).logsumexp(2)
        return self._in_concept_order((classes - others)[:, :-1], self.rest(features))

    def start_at(self, log_odds: Tensor) -> None:
        self.rest.get_parameter("1.bias").copy_(log_odds[self.other_columns])

    def loss(self, features: Tensor, targets: Tensor, criterion: Criterion) -> Tensor:
        """Return weight * modality cross-entropy + (1 - weight) * the other concepts' loss."""
        classes = modality_targets(targets[:, self.modality_columns].bool())
        modality = functional.cross_entropy(self.modality(features).float(), classes)
        rest = criterion(self.rest(features), targets[:, self.other_columns])
        if self.training:
            self.running_sums += torch.stack([modality, rest]).detach() * len(features)
        # Evaluation keeps the initial weight, so that tune losses compare across epochs.
        weight = self.weight if self.training else self._first_weight
        return weight * modality + (1 - weight) * rest

    def probabilities(self, features: Tensor) -> Tensor:
        modalities = self.modality(features).softmax(1)[:, :-1]  # Without the class "none".
        return self._in_concept_order(modalities, self.rest(features).sigmoid())

    def after_epoch(self, epoch: int) -> None:
        # The rule reads training losses, because a final fit has no tune split.
        self.weights_used[epoch - 1], self.loss_sums[epoch - 1] = self.weight, self.running_sums
        self.running_sums.zero_()
        if epoch > 1:
            before, after = (Losses(*row) for row in self.loss_sums[epoch - 2 : epoch].tolist())
            self.weight.fill_(adapt_weight(self.weight.item(), before, after, self._step))

    def after_training(
        self, data: TrainingData, features: FeatureBatches, context: Context
    ) -> None:
        # The best weights predate their epoch's `after_epoch`, so `weights_used` lacks that epoch.
        used = [*self.weights_used[self.weights_used > 0].tolist(), self.weight.item()]
        context.record(modality_weights=[round(weight, 6) for weight in used])

    def concept_rows(
        self, weights: Mapping[str, Tensor], concepts: Concepts
    ) -> Mapping[str, Sequence[str]]:
        modalities, others = (
            [concepts[column] for column in weights[name].tolist()]
            for name in ("modality_columns", "other_columns")
        )
        layers = {"modality.1": [*modalities, "none"], "rest.1": others}
        return {f"{name}.{part}": layers[name] for name in layers for part in ("weight", "bias")}

    def _in_concept_order(self, modalities: Tensor, rest: Tensor) -> Tensor:
        joined = torch.cat([modalities, rest], dim=1)
        return joined[:, torch.cat([self.modality_columns, self.other_columns]).argsort()]


def modality_targets(present: Tensor) -> Tensor:
    """Return soft targets: uniform over an image's modalities, or else a last class, "none"."""
    classes = torch.cat([present, ~present.any(1, keepdim=True)], dim=1).float()
    return classes / classes.sum(1, keepdim=True)


class Losses(NamedTuple):
    modality: float
    rest: float


def adapt_weight(weight: float, before: Losses, after: Losses, step: float) -> float:
    """Move the modality head's weight towards the head whose loss fared worse in the last epoch.

    Each of the paper's cases comes down to this, whether the total loss rose or fell. Relative
    changes are compared, because the two losses differ in scale.
    """
    modality, rest = ((new - old) / max(old, 1e-12) for old, new in zip(before, after, strict=True))
    if modality > 0 and rest > 0:
        step /= 2  # Here the paper adjusts "slightly".
    moved = weight * (1 + step * float(np.sign(modality - rest)))
    # Keep the weight away from 0 and 1, where one head would stop learning.
    return min(max(moved, min(weight, _MIN_WEIGHT)), max(weight, 1 - _MIN_WEIGHT))
