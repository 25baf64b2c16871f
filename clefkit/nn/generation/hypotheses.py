"""What beam search and sampling share: the captions in progress, and their penalties."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from clefkit.api import ClefkitError, DecodingOptions
from clefkit.nn.generation.step import Step, VocabularyInfo


class NonFiniteLogitsError(ClefkitError):
    """The model's output has overflowed, and a search would return garbage."""


class Hypothesis(NamedTuple):
    """A finished caption."""

    score: float
    """Its log-probability, after the penalties and any guidance."""
    tokens: list[int]
    """No start token. The last is the end token, unless the caption was cut at `max_tokens`."""


def fetch_choices(log_probs: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Copy the chosen tokens and their log-probabilities to the CPU, flat, in one transfer."""
    # fp32 holds every integer up to 2**24, which is far above any vocabulary's size.
    both = torch.stack([log_probs.flatten(), tokens.flatten().float()]).cpu()
    # One logit of NaN or infinity makes its whole row NaN, and NaN is chosen before any number.
    if both[0].isnan().any():
        raise NonFiniteLogitsError(
            "The model's logits are not finite. Some models overflow in fp16: use precision=bf16 "
            "if the device has it, or else precision=fp32. In those, the weights are damaged or "
            "training diverged."
        )
    return both[0], both[1].long()


class Hypotheses:
    """A batch's captions: the unfinished as rows of one length, and the `finished` by image."""

    def __init__(
        self, rows_per_image: Sequence[int], vocabulary: VocabularyInfo, options: DecodingOptions
    ) -> None:
        self._vocabulary = vocabulary
        self._options = options
        end = torch.tensor([vocabulary.end], device=vocabulary.banned.device)
        self._banned_or_end = torch.cat([vocabulary.banned.nonzero()[:, 0], end])
        images = [image for image, rows in enumerate(rows_per_image) for _ in range(rows)]
        self.images = self.parents = torch.tensor(images)
        self.tokens = self.images.new_empty(len(images), 0)
        self.totals = torch.zeros(len(images))
        self.finished: list[list[Hypothesis]] = [[] for _ in rows_per_image]

    def next_log_probs(self, step: Step) -> Tensor:
        """Return each row's next-token log-probabilities, after the penalties and bans.

        The penalties and bans never wait for the device, so they are queued while it runs the step.
        """
        vocabulary, options = self._vocabulary, self._options
        rows = torch.cat([self.parents[:, None], self.tokens], dim=1).to(vocabulary.banned.device)
        parents, tokens = rows[:, 0].contiguous(), rows[:, 1:]
        length = tokens.shape[1]
        last = tokens[:, -1] if length else tokens.new_full([len(tokens)], vocabulary.start)
        logits = step(parents, last)
        if logits.shape != (shape := (len(last), len(vocabulary.banned))):
            raise ClefkitError(
                f"The next-token logits must have the shape {shape}, which is rows x vocabulary "
                f"size, and not {tuple(logits.shape)}."
            )
        scores = logits.float().log_softmax(dim=1)
        if options.repetition_penalty != 1:
            scores.scatter_(1, tokens, scores.gather(1, tokens) * options.repetition_penalty)
        end_scores = scores[:, vocabulary.end].clone()
        scores.index_fill_(1, self._banned_or_end, -math.inf)
        if 0 < (size := options.no_repeat_ngram) <= length:
            ngrams = tokens.unfold(1, size, 1)
            same_prefix = (ngrams[..., :-1] == tokens[:, None, length - size + 1 :]).all(dim=2)
            # The other n-grams ban the end token again, which is settled below.
            scores.scatter_(1, ngrams[..., -1].where(same_prefix, vocabulary.end), -math.inf)
        has_word = vocabulary.is_word[tokens].any(dim=1)
        if length + 1 == options.max_tokens:
            scores.masked_fill_(~(has_word[:, None] | vocabulary.is_word), -math.inf)
        all_banned = scores.amax(dim=1).isinf()
        may_end = all_banned | has_word if length >= options.min_tokens else all_banned
        scores[:, vocabulary.end] = end_scores.where(may_end, -math.inf)
        return scores

    def scores(self, parents: Tensor, log_probs: Tensor) -> Tensor:
        """Return the length-normalised scores that these rows would have with one more token."""
        divisor: float = (self.tokens.shape[1] + 1) ** self._options.length_penalty
        return (self.totals[parents] + log_probs) / divisor

    def extend(
        self, parents: Tensor, tokens: Tensor, log_probs: Tensor, guidance: Tensor | float = 0.0
    ) -> None:
        """Append each token to its parent row, and move the captions that end to `finished`."""
        images, totals = self.images[parents], self.totals[parents] + log_probs
        captions = torch.cat([self.tokens[parents], tokens[:, None]], dim=1)
        ended = (tokens == self._vocabulary.end) | (captions.shape[1] == self._options.max_tokens)
        scores = self.scores(parents, log_probs) + guidance
        done = (values[ended].tolist() for values in (images, scores, captions))
        for image, score, caption in zip(*done, strict=True):
            self.finished[image].append(Hypothesis(score, caption))
        self.images, self.parents = images[~ended], parents[~ended]
        self.tokens, self.totals = captions[~ended], totals[~ended]

    def ranked(self) -> list[list[Hypothesis]]:
        return [sorted(captions, reverse=True) for captions in self.finished]
