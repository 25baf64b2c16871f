"""What every trained tagger puts on its backbone, and the parts from which each builds its own."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from clefkit.nn import Pooling

if TYPE_CHECKING:
    from clefkit_plugins.taggers.neural.plugins import Cnn


class Head(nn.Module, ABC):
    """All that is not the backbone: pooling, and the layers from pooled features to scores."""

    centre: Tensor
    spread: Tensor

    def __init__(self, options: Cnn, features: int) -> None:
        super().__init__()
        self.pooling = pooling_of(options)
        self.register_buffer("centre", torch.zeros(features))
        self.register_buffer("spread", torch.ones(features))

    @abstractmethod
    def start_at_base_rates(self, targets: NDArray[np.bool_]) -> None:
        """Spare the first epochs the work of learning that most concepts are rare."""

    @abstractmethod
    def loss(self, pooled: Tensor, targets: Tensor) -> Tensor:
        """Return the mean loss of an image."""

    @abstractmethod
    def probabilities(self, pooled: Tensor) -> Tensor:
        """Return images x concepts."""

    def scores(self, views: Sequence[Tensor]) -> Tensor:
        """Return the tagger's scores from the pooled features of each view of the same images."""
        return torch.stack([self.probabilities(pooled) for pooled in views]).mean(0)

    def after_epoch(self, epoch: int) -> None:
        """Change what should differ in the next epoch. Only buffers outlive an interruption."""

    def standardise(self, features: NDArray[np.float32]) -> None:
        """Let one learning rate suit frozen backbones whose features differ in scale."""
        spread = torch.from_numpy(features.std(axis=0))
        self.centre.copy_(torch.from_numpy(features.mean(axis=0)))
        # A nearly dead feature must not be blown up.
        self.spread.copy_(spread.clamp(min=max(0.1 * spread.mean().item(), 1e-12)))

    def standardised(self, pooled: Tensor) -> Tensor:
        return (pooled - self.centre) / self.spread


def pooling_of(options: Cnn) -> Pooling:
    return Pooling(options.pooling, power=options.gem_power, learn_power=options.learn_gem_power)


def feed_forward(options: Cnn, inputs: int, outputs: int) -> tuple[nn.Sequential, nn.Linear]:
    """Return the hidden layers, and the output layer that follows them."""
    widths = (inputs, *options.hidden)
    hidden = nn.Sequential(nn.Dropout(options.dropout))
    for before, after in pairwise(widths):
        hidden.extend([nn.Linear(before, after), nn.ReLU(), nn.Dropout(options.dropout)])
    return hidden, nn.Linear(widths[-1], outputs)


def base_rates(targets: NDArray[np.bool_]) -> Tensor:
    """Return each column's share of images, kept off 0 and 1: a fold may lack a concept."""
    return torch.from_numpy((targets.sum(axis=0) + 0.5) / (len(targets) + 1))


def concept_loss(options: Cnn, logits: Tensor, targets: Tensor) -> Tensor:
    """Return the loss that the options name, summed over concepts and averaged over images."""
    logits = logits.float()
    if options.loss == "bce":
        total = functional.binary_cross_entropy_with_logits(
            logits, targets.float(), reduction="sum"
        )
    else:
        total = asymmetric_loss(logits, targets, options.negative_focus, options.negative_clip)
    return total / len(logits)


def asymmetric_loss(logits: Tensor, targets: Tensor, focus: float, clip: float) -> Tensor:
    """Ridnik et al., Asymmetric Loss for Multi-Label Classification, 2021, summed."""
    # A power below 1 has no finite slope at 0.
    shifted = (logits.sigmoid() - clip).clamp(min=1e-12)
    # This is log(1 - shifted), in a form that stays finite for a sure mistake.
    log_absent = torch.logaddexp(functional.logsigmoid(-logits), logits.new_tensor(clip).log())
    negative = shifted.pow(focus) * log_absent.clamp(max=0)
    return -torch.where(targets, functional.logsigmoid(logits), negative).sum()
