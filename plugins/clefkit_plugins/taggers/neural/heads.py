"""The base class of the taggers' heads, and the layers and losses that they share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from clefkit.nn import Pooling
from clefkit_plugins.taggers.neural.options import CnnOptions


class Head(nn.Module, ABC):
    """Everything after the backbone: pooling, and the layers from pooled features to scores."""

    centre: Tensor
    spread: Tensor

    def __init__(self, options: CnnOptions, features: int) -> None:
        super().__init__()
        self.options = options
        self.pooling = make_pooling(options)
        self.register_buffer("centre", torch.zeros(features))
        self.register_buffer("spread", torch.ones(features))

    @abstractmethod
    def init_output_bias(self, targets: NDArray[np.bool_]) -> None:
        """Start at the concepts' base rates, so no epochs go to learning that most are rare."""

    @abstractmethod
    def loss(self, pooled: Tensor, targets: Tensor) -> Tensor:
        """Return the loss, averaged over the batch."""

    @abstractmethod
    def probabilities(self, pooled: Tensor) -> Tensor:
        """Return probabilities of shape (images, concepts)."""

    def scores(self, views: Sequence[Tensor]) -> Tensor:
        """Return the tagger's scores, given one batch's pooled features under each TTA view."""
        return torch.stack([self.probabilities(pooled) for pooled in views]).mean(0)

    def after_epoch(self, epoch: int) -> None:
        """Update the head between epochs. Keep state in buffers, which a checkpoint restores."""

    def fit_standardisation(self, features: NDArray[np.float32]) -> None:
        """Store the features' mean and std, so one learning rate suits any frozen backbone."""
        spread = torch.from_numpy(features.std(axis=0))
        self.centre.copy_(torch.from_numpy(features.mean(axis=0)))
        # The floor keeps a nearly constant feature from being amplified.
        self.spread.copy_(spread.clamp(min=max(0.1 * spread.mean().item(), 1e-12)))

    def standardised(self, pooled: Tensor) -> Tensor:
        return (pooled - self.centre) / self.spread


def make_pooling(options: CnnOptions) -> Pooling:
    return Pooling(options.pooling, power=options.gem_power, learn_power=options.learn_gem_power)


def feed_forward(options: CnnOptions, inputs: int, outputs: int) -> tuple[nn.Sequential, nn.Linear]:
    """Return an MLP as its hidden layers and its output layer."""
    widths = (inputs, *options.hidden)
    hidden = nn.Sequential(nn.Dropout(options.dropout))
    for n_in, n_out in pairwise(widths):
        hidden.extend([nn.Linear(n_in, n_out), nn.ReLU(), nn.Dropout(options.dropout)])
    return hidden, nn.Linear(widths[-1], outputs)


def base_rates(targets: NDArray[np.bool_]) -> Tensor:
    """Return each concept's frequency, smoothed away from 0 and 1 as a fold may lack a concept."""
    return torch.from_numpy((targets.sum(axis=0) + 0.5) / (len(targets) + 1))


def concept_loss(options: CnnOptions, logits: Tensor, targets: Tensor) -> Tensor:
    """Return the loss named by `options.loss`, summed over concepts and averaged over images."""
    logits = logits.float()
    if options.loss == "bce":
        total = functional.binary_cross_entropy_with_logits(
            logits, targets.float(), reduction="sum"
        )
    else:
        total = asymmetric_loss(logits, targets, options.negative_focus, options.negative_clip)
    return total / len(logits)


def asymmetric_loss(logits: Tensor, targets: Tensor, focus: float, clip: float) -> Tensor:
    """The summed loss of Ridnik et al., Asymmetric Loss for Multi-Label Classification, 2021."""
    # With focus < 1, the gradient of the power would be infinite at 0.
    shifted = (logits.sigmoid() - clip).clamp(min=1e-12)
    # This is log(1 - shifted), in a form that stays finite for a confident mistake.
    log_absent = torch.logaddexp(functional.logsigmoid(-logits), logits.new_tensor(clip).log())
    negative = shifted.pow(focus) * log_absent.clamp(max=0)
    return -torch.where(targets, functional.logsigmoid(logits), negative).sum()
