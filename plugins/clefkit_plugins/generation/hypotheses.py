"""What beam search and sampling share: their view of a model, and the captions in progress."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self, TypeAlias

import torch
from torch import Tensor

from clefkit_plugins.generation.options import DecodingOptions

Step: TypeAlias = Callable[[Tensor, Tensor], Tensor]
"""`step(parents, tokens)` appends `tokens[i]` to row `parents[i]` of the previous call, and returns
each new row's next-token logits. In the first call, `parents` indexes the batch's images."""


@dataclass(frozen=True, kw_only=True)
class VocabularyInfo:
    """The start and end tokens of a vocabulary, and two masks over its tokens."""

    start: int
    end: int
    banned: Tensor
    """Never generated: the unknown token, padding and the like."""
    is_word: Tensor
    """The token has a letter or a digit. A caption cannot end before it has such a token."""

    @classmethod
    def of(cls, texts: Iterable[str], *, start: int, end: int, banned: Sequence[int]) -> Self:
        """Describe a vocabulary from the text of each of its tokens."""
        is_word = torch.tensor([any(map(str.isalnum, text)) for text in texts])
        mask = torch.zeros_like(is_word)
        mask[list(banned)] = True
        return cls(start=start, end=end, banned=mask, is_word=is_word)

    def to(self, device: torch.device) -> Self:
        return replace(self, banned=self.banned.to(device), is_word=self.is_word.to(device))


class Hypothesis(NamedTuple):
    score: float
    tokens: list[int]
    """Includes the end token, unless the caption was cut at `max_tokens`."""


class Hypotheses:
    """A batch's captions: the unfinished as rows of one length, and the `finished` by image."""

    def __init__(
        self, rows_per_image: Sequence[int], vocabulary: VocabularyInfo, options: DecodingOptions
    ) -> None:
        self._vocabulary = vocabulary
        self._options = options
        images = [image for image, rows in enumerate(rows_per_image) for _ in range(rows)]
        self.images = self.parents = torch.tensor(images)
        self.tokens = self.images.new_empty(len(images), 0)
        self.totals = torch.zeros(len(images))
        self.finished: list[list[Hypothesis]] = [[] for _ in rows_per_image]

    def next_log_probs(self, step: Step) -> Tensor:
        """Return each row's next-token log-probabilities, after the penalties and bans."""
        vocabulary, options = self._vocabulary, self._options
        tokens = self.tokens.to(vocabulary.banned.device)
        length = tokens.shape[1]
        last = tokens[:, -1] if length else tokens.new_full([len(tokens)], vocabulary.start)
        scores = step(self.parents.to(tokens.device), last).float().log_softmax(dim=1)
        scores.scatter_(1, tokens, scores.gather(1, tokens) * options.repetition_penalty)
        end_scores = scores[:, vocabulary.end].clone()
        scores.masked_fill_(vocabulary.banned, -math.inf)
        if 0 < (size := options.no_repeat_ngram) <= length:
            ngrams = tokens.unfold(1, size, 1)
            same_prefix = (ngrams[..., :-1] == tokens[:, None, length - size + 1 :]).all(dim=2)
            scores[same_prefix.nonzero()[:, 0], ngrams[..., -1][same_prefix]] = -math.inf
        wordless = ~vocabulary.is_word[tokens].any(dim=1)
        if length + 1 == options.max_tokens:
            scores.masked_fill_(wordless[:, None] & ~vocabulary.is_word, -math.inf)
        scores[:, vocabulary.end] = -math.inf
        all_banned = scores.amax(dim=1).isinf()
        may_end = all_banned | (~wordless & (length >= options.min_tokens))
        scores[:, vocabulary.end] = end_scores.masked_fill(~may_end, -math.inf)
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
        for row in ended.nonzero()[:, 0].tolist():
            hypothesis = Hypothesis(float(scores[row]), captions[row].tolist())
            self.finished[int(images[row])].append(hypothesis)
        self.images, self.parents = images[~ended], parents[~ended]
        self.tokens, self.totals = captions[~ended], totals[~ended]

    def ranked(self) -> list[list[Hypothesis]]:
        return [sorted(captions, reverse=True) for captions in self.finished]
