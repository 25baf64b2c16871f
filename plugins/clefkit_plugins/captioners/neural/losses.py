"""What a captioner minimises: cross-entropy, or the self-critical loss of Rennie et al., 2017."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

import torch
from torch import Tensor, nn

from clefkit_plugins.captioners.neural.model import CaptionModel, padded
from clefkit_plugins.generation.options import DecodingOptions
from clefkit_plugins.generation.search import sample, search

Reward: TypeAlias = Callable[[Sequence[int], Sequence[str]], list[float | None]]
"""Judges captions of the training images at some positions."""


class CaptionLoss(nn.Module):
    """The loss of a batch for each token of a caption of `mean_length`.

    Dividing by the batch's own length would favour short captions, which share their batches.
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
        """Make a sample likelier by as much as its reward exceeds that of the greedy caption."""
        decoder, symbols = self.model.decoder, self.model.symbols
        # Any cut or penalty in the sampling would bias the gradient.
        plain = DecodingOptions(max_tokens=self.model.options.train_tokens)
        seeds = torch.randint(2**62, (len(memory), 1)).tolist()
        with _without_dropout(decoder):
            with torch.no_grad():
                drawn = sample(decoder.stepper(memory), seeds, symbols, plain)
                greedy = search(decoder.stepper(memory), len(memory), symbols, plain)
            # Autocast would reuse the weights that it has just cast, which carry no gradient.
            torch.clear_autocast_cache()
            targets = padded([found[0].tokens for found in drawn]).to(memory.device)
            likelihood = self.model.log_likelihood(memory, targets, ban=True)
        texts = [decoder.decode(found[0].tokens) for found in drawn + greedy]
        values = reward(2 * positions.tolist(), texts)
        advantages = [
            0.0 if ours is None or baseline is None else ours - baseline
            for ours, baseline in zip(values[: len(drawn)], values[len(drawn) :], strict=True)
        ]
        return -(likelihood.new_tensor(advantages) * likelihood).mean()


@contextmanager
def _without_dropout(decoder: nn.Module) -> Iterator[None]:
    """Let one and the same model draw a caption and rescore it."""
    training = decoder.training
    for module in decoder.modules():
        module.training = isinstance(module, nn.RNNBase)  # cuDNN has no gradient otherwise.
    try:
        yield
    finally:
        decoder.train(training)
