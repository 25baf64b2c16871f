"""What training on rewards needs of a captioner's model."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional

from clefkit.api import DecodingOptions
from clefkit.nn import Hypothesis, VocabularyInfo

IGNORED = -100
"""A target that is padding, or part of a prompt."""


class Policy(Protocol):
    """A model on one batch of images, which it encodes only once.

    Dropout must be off in `decode` and `log_probs`, so that a sample is rescored by the same
    network that drew it.
    """

    def decode(
        self, options: DecodingOptions, seeds: Sequence[Sequence[int]] = ()
    ) -> list[list[Hypothesis]]:
        """Search, or draw a sample for each of `seeds[image]`."""

    def text(self, tokens: Sequence[int]) -> str: ...

    def log_probs(self, captions: Sequence[Sequence[Sequence[int]]]) -> Tensor:
        """Return `sampling_log_probs` of every token of `captions[sample][image]`, in order."""

    def cross_entropy(self) -> Tensor:
        """Return the mean over the images of their gold captions' negative log-likelihood."""


def sampling_log_probs(logits: Tensor, targets: Tensor, vocabulary: VocabularyInfo) -> Tensor:
    """Return the log-probability of each target that is not `IGNORED`, under `sample`'s bans."""
    kept = targets != IGNORED
    is_word = vocabulary.is_word[targets.clamp(min=0)] & kept
    wordless = (is_word.cumsum(dim=1) - is_word.long() == 0)[kept]
    banned = vocabulary.banned.repeat(len(wordless), 1)
    banned[:, vocabulary.end] = wordless  # It may be among `banned` too, as a special token.
    scores = logits[kept].float().masked_fill(banned, -torch.inf)
    return -functional.cross_entropy(scores, targets[kept], reduction="none")
