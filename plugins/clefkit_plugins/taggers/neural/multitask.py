"""The `multitask` tagger: a softmax head for the modality, and a sigmoid head for the rest.

Kaliosis et al., AUEB NLP Group at ImageCLEFmedical Caption 2023, section 3.1.2. The multi-task
loss is `MultitaskHead.loss`, and `adapt_weight` rebalances its two terms between epochs.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from clefkit.api import Concepts, Context, TrainingData
from clefkit.nn import concept_loss
from clefkit_plugins.taggers.neural import training
from clefkit_plugins.taggers.neural.heads import Head, base_rates, feed_forward
from clefkit_plugins.taggers.neural.options import MultitaskOptions

_MIN_WEIGHT = 0.01


class MultitaskHead(Head):
    options: MultitaskOptions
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
        self, options: MultitaskOptions, features: int, concepts: int, columns: Sequence[int]
    ) -> None:
        """`columns` are the positions of the modalities among all the concepts."""
        super().__init__(options, features)
        others = [column for column in range(concepts) if column not in columns]
        self.register_buffer("modality_columns", torch.tensor(columns))
        self.register_buffer("other_columns", torch.tensor(others, dtype=torch.int64))
        self.register_buffer("weight", torch.tensor(options.modality_weight))
        self.register_buffer("weights_used", torch.zeros(options.epochs))
        self.register_buffer("loss_sums", torch.zeros(options.epochs, 2))
        self.register_buffer("running_sums", torch.zeros(2))
        self.modality = nn.Sequential(*feed_forward(options, features, len(columns) + 1))
        self.rest = nn.Sequential(*feed_forward(options, features, len(others)))

    @torch.no_grad()
    def init_output_bias(self, targets: NDArray[np.bool_]) -> None:
        self.rest.get_parameter("1.bias").copy_(base_rates(targets)[self.other_columns].logit())

    def loss(self, pooled: Tensor, targets: Tensor) -> Tensor:
        """Return weight * modality cross-entropy + (1 - weight) * the other concepts' loss."""
        inputs = self.standardised(pooled)
        classes = modality_targets(targets[:, self.modality_columns])
        modality = functional.cross_entropy(self.modality(inputs).float(), classes)
        rest = concept_loss(self.options, self.rest(inputs), targets[:, self.other_columns])
        if self.training:
            self.running_sums += torch.stack([modality, rest]).detach() * len(pooled)
        # Evaluation keeps the initial weight, so that tune losses compare across epochs.
        weight = self.weight if self.training else self.options.modality_weight
        return weight * modality + (1 - weight) * rest

    def probabilities(self, pooled: Tensor) -> Tensor:
        inputs = self.standardised(pooled)
        modalities = self.modality(inputs).softmax(1)[:, :-1]  # Without the class "none".
        return self._in_concept_order(modalities, self.rest(inputs).sigmoid())

    def logits(self, pooled: Tensor) -> Tensor:
        inputs = self.standardised(pooled)
        classes = self.modality(inputs)
        itself = torch.eye(classes.shape[1], dtype=torch.bool, device=classes.device)
        others = classes[:, None].masked_fill(itself, -torch.inf).logsumexp(2)
        return self._in_concept_order((classes - others)[:, :-1], self.rest(inputs))

    def _in_concept_order(self, modalities: Tensor, rest: Tensor) -> Tensor:
        joined = torch.cat([modalities, rest], dim=1)
        return joined[:, torch.cat([self.modality_columns, self.other_columns]).argsort()]

    def concept_rows(
        self, weights: Mapping[str, Tensor], concepts: Concepts
    ) -> Mapping[str, Sequence[str]]:
        modalities, others = (
            [concepts[column] for column in weights[name].tolist()]
            for name in ("modality_columns", "other_columns")
        )
        layers = {"modality.1": [*modalities, "none"], "rest.1": others}
        return {f"{name}.{part}": layers[name] for name in layers for part in ("weight", "bias")}

    def after_epoch(self, epoch: int) -> None:
        # The rule reads training losses, because a final fit has no tune split.
        self.weights_used[epoch - 1], self.loss_sums[epoch - 1] = self.weight, self.running_sums
        self.running_sums.zero_()
        if epoch > 1:
            before, after = (Losses(*row) for row in self.loss_sums[epoch - 2 : epoch].tolist())
            step = self.options.weight_step
            self.weight.fill_(adapt_weight(self.weight.item(), before, after, step))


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


def fit(options: MultitaskOptions, data: TrainingData, folder: Path, context: Context) -> None:
    columns = training.modality_columns(options, data, context)

    def make_head(features: int) -> MultitaskHead:
        return MultitaskHead(options, features, len(data.concepts), columns)

    head = training.fit_head(options, make_head, data, folder, context)
    # The best checkpoint predates its epoch's `after_epoch`, so `weights_used` lacks that epoch.
    used = [*head.weights_used[head.weights_used > 0].tolist(), head.weight.item()]
    context.record(modality_weights=[round(weight, 6) for weight in used])
    training.save_head(head, folder)


def load(options: MultitaskOptions, folder: Path) -> MultitaskHead:
    def make_head(weights: dict[str, Tensor]) -> MultitaskHead:
        columns = weights["modality_columns"].tolist()
        concepts = len(columns) + len(weights["other_columns"])
        return MultitaskHead(options, len(weights["centre"]), concepts, columns)

    return training.load_head(make_head, folder)
