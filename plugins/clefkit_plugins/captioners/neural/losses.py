"""A neural captioner's loss: cross-entropy, or a policy gradient on rewards."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from clefkit.api import DecodingOptions
from clefkit.nn import Hypothesis, RewardLoss, sampling_log_probs
from clefkit_plugins.captioners.neural.model import CaptionModel, padded

_PASSES = 4


class CaptionLoss(nn.Module):
    """The mean loss of a batch's captions, divided by the training set's `mean_length` in tokens.

    Batches are grouped by length, so dividing by a batch's own would overweight short captions.
    """

    def __init__(self, model: CaptionModel, mean_length: float, reward: RewardLoss | None) -> None:
        super().__init__()
        self.model = model
        self._mean_length = mean_length
        self._reward = reward

    def forward(self, targets: Tensor, positions: Tensor, **image: Tensor) -> Tensor:
        policy = DecoderPolicy(self.model, self.model.encoder(**image), targets)
        loss = self._reward(policy, positions) if self._reward else policy.cross_entropy()
        loss = loss / self._mean_length
        if (l2 := self.model.options.l2) and self.training:
            trained = (weights for weights in self.parameters() if weights.requires_grad)
            loss = loss + l2 / 2 * sum(weights.square().sum() for weights in trained)
        return loss


@dataclass(frozen=True)
class DecoderPolicy:
    """The `Policy` of a decoder, on the encoder's `memory` of a batch."""

    model: CaptionModel
    memory: Tensor
    targets: Tensor

    def decode(
        self, options: DecodingOptions, seeds: Sequence[Sequence[int]] = ()
    ) -> list[list[Hypothesis]]:
        with _without_dropout(self.model.decoder):
            return self.model.search(self.memory, options, seeds)

    def text(self, tokens: Sequence[int]) -> str:
        return self.model.decoder.decode(tokens)

    def log_probs(self, captions: Sequence[Sequence[Sequence[int]]]) -> Tensor:
        rows = [tokens for row in captions for tokens in row]
        # Samples differ so much in length that one pass would be mostly padding.
        by_length = torch.tensor([len(tokens) for tokens in rows]).argsort(stable=True)
        found: dict[int, Tensor] = {}
        for part in by_length.chunk(_PASSES):
            indices = part.tolist()
            targets = padded([rows[at] for at in indices]).to(self.memory.device)
            memory = self.memory[part.to(targets.device) % len(self.memory)]
            with _without_dropout(self.model.decoder):
                logits = self.model.logits(memory, targets)
            log_probs = sampling_log_probs(logits, targets, self.model.vocabulary)
            found.update(
                zip(indices, log_probs.split([len(rows[at]) for at in indices]), strict=True)
            )
        return torch.cat([found[at] for at in range(len(rows))])

    def cross_entropy(self) -> Tensor:
        return -self.model.log_likelihood(self.memory, self.targets).mean()


@contextmanager
def _without_dropout(decoder: nn.Module) -> Iterator[None]:
    training = decoder.training
    for module in decoder.modules():
        module.training = isinstance(module, nn.RNNBase)  # cuDNN's backward needs training mode.
    try:
        yield
    finally:
        decoder.train(training)
