"""A captioner's loss: cross-entropy, or the self-critical loss of Rennie et al., 2017."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

import torch
from torch import Tensor, nn

from clefkit.api import DecodingOptions
from clefkit.nn import beam_search, sample
from clefkit_plugins.captioners.neural.model import CaptionModel, padded

Reward: TypeAlias = Callable[[Sequence[int], Sequence[str]], list[float | None]]
"""`reward(positions, captions)` scores a caption for each of these training images."""


class CaptionLoss(nn.Module):
    """The mean loss of a batch's captions, divided by the training set's `mean_length` in tokens.

    Batches are grouped by length, so dividing by a batch's own would overweight short captions.
    """

    def __init__(self, model: CaptionModel, mean_length: float, reward: Reward | None) -> None:
        super().__init__()
        self.model = model
        self._mean_length = mean_length
        self._reward = reward

    def forward(self, targets: Tensor, positions: Tensor, **image: Tensor) -> Tensor:
        options = self.model.options
        memory = self.model.encoder(**image)
        share = options.cross_entropy_share if self._reward else 1.0
        loss: Tensor = memory.new_zeros(())
        if share:
            loss = loss - share * self.model.log_likelihood(memory, targets).mean()
        if self._reward:
            loss = loss + (1 - share) * self._self_critical(memory, positions, self._reward)
        loss = loss / self._mean_length
        if options.l2 and self.training:
            trained = (weights for weights in self.parameters() if weights.requires_grad)
            loss = loss + options.l2 / 2 * sum(weights.square().sum() for weights in trained)
        return loss

    def _self_critical(self, memory: Tensor, positions: Tensor, reward: Reward) -> Tensor:
        """REINFORCE on one sample for each image, with the greedy caption's reward as baseline."""
        decoder, vocabulary = self.model.decoder, self.model.vocabulary
        # Any truncation or penalty in the sampling would bias the gradient.
        plain = DecodingOptions(max_tokens=self.model.options.train_tokens)
        seeds = torch.randint(2**62, (len(memory), 1)).tolist()
        with _without_dropout(decoder):
            with torch.no_grad():
                drawn = sample(decoder.stepper(memory), seeds, vocabulary, plain)
                greedy = beam_search(decoder.stepper(memory), len(memory), vocabulary, plain)
            # Autocast would reuse the weights that it cast under no_grad, which carry no gradient.
            torch.clear_autocast_cache()
            targets = padded([best.tokens for best, *_ in drawn]).to(memory.device)
            likelihood = self.model.log_likelihood(memory, targets, ban=True)
        texts = [decoder.decode(best.tokens) for best, *_ in drawn + greedy]
        rewards = reward(2 * positions.tolist(), texts)
        advantages = [
            0.0 if sampled is None or baseline is None else sampled - baseline
            for sampled, baseline in zip(rewards[: len(drawn)], rewards[len(drawn) :], strict=True)
        ]
        return -(likelihood.new_tensor(advantages) * likelihood).mean()


@contextmanager
def _without_dropout(decoder: nn.Module) -> Iterator[None]:
    """Turn dropout off, so that a sample is rescored by the same network that drew it."""
    training = decoder.training
    for module in decoder.modules():
        module.training = isinstance(module, nn.RNNBase)  # cuDNN's backward needs training mode.
    try:
        yield
    finally:
        decoder.train(training)
