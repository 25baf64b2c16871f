"""The base class of the taggers' heads, and the layers that they share."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from clefkit.api import Concepts
from clefkit.nn import Pooling
from clefkit_plugins.balancing import balancing_scale
from clefkit_plugins.taggers.neural.options import CnnOptions


class Head(nn.Module, ABC):
    """Everything after the backbone: pooling, and the layers from pooled features to scores."""

    centre: Tensor
    spread: Tensor
    per_fit: tuple[str, ...] = ()
    """How the names of the tensors start that belong to one fit, and that `init` leaves alone."""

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
    def logits(self, pooled: Tensor) -> Tensor:
        """Return log-odds of shape (images, concepts)."""

    def probabilities(self, pooled: Tensor) -> Tensor:
        return self.logits(pooled).sigmoid()

    @abstractmethod
    def concept_rows(
        self, weights: Mapping[str, Tensor], concepts: Concepts
    ) -> Mapping[str, Sequence[str]]:
        """Map the tensors with a row for each concept to those CUIs, for such a head's weights."""

    def scores(self, views: Sequence[Tensor]) -> Tensor:
        """Return the tagger's scores, given one batch's pooled features under each TTA view."""
        return torch.stack([self.probabilities(pooled) for pooled in views]).mean(0)

    def after_epoch(self, epoch: int) -> None:
        """Update the head between epochs. Keep state in buffers, which a checkpoint restores."""

    def fit_standardisation(self, features: NDArray[np.float32], widths: Sequence[int]) -> None:
        """Store the features' mean and std, so one learning rate suits any frozen backbone.

        `widths` are those of concatenated backbones, of which the widest would otherwise dominate.
        """
        spread = torch.from_numpy(features.std(axis=0))
        self.centre.copy_(torch.from_numpy(features.mean(axis=0)))
        # The floor keeps a nearly constant feature from being amplified.
        self.spread.copy_(spread.clamp(min=max(0.1 * spread.mean().item(), 1e-12)))
        if widths:
            self.spread /= torch.from_numpy(balancing_scale((spread / self.spread).numpy(), widths))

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
