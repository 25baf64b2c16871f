"""Greedy search, beam search and sampling, in batches, for any model that writes token by token."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self, TypeAlias

import torch
from torch import Tensor

from clefkit_plugins.generation.options import DecodingOptions

Step: TypeAlias = Callable[[Tensor, Tensor], Tensor]
"""`step(parents, tokens)` adds a token to each of these rows of its last call, and returns the
logits of the next. In the first call, the rows are the images."""

Guide: TypeAlias = Callable[[Tensor, Tensor], Tensor]
"""`guide(images, captions)` returns a term to add to the score of each partial caption, given as
a row of tokens with the position of its image. It judges the whole row, so it is not summed."""

_GUIDED_SHORTLIST = 50
"""A guide is asked about this many of each row's likeliest tokens."""


@dataclass(frozen=True, kw_only=True)
class VocabularyInfo:
    """What the search must know of a vocabulary. The masks have an entry for each token."""

    start: int
    end: int
    banned: Tensor
    """Never written: unknown words, padding and the like."""
    wordy: Tensor
    """Holds a letter or a digit. A caption cannot end without one."""

    @classmethod
    def of(cls, texts: Iterable[str], *, start: int, end: int, banned: Sequence[int]) -> Self:
        """Describe a vocabulary from the text of each of its tokens."""
        wordy = torch.tensor([any(map(str.isalnum, text)) for text in texts])
        mask = torch.zeros_like(wordy)
        mask[list(banned)] = True
        return cls(start=start, end=end, banned=mask, wordy=wordy)

    def to(self, device: torch.device) -> Self:
        return replace(self, banned=self.banned.to(device), wordy=self.wordy.to(device))


class Hypothesis(NamedTuple):
    score: float
    tokens: list[int]
    """With the end symbol, unless the caption was cut at `max_tokens`."""


@torch.no_grad()
def search(
    step: Step,
    images: int,
    symbols: VocabularyInfo,
    options: DecodingOptions,
    guide: Guide | None = None,
) -> list[list[Hypothesis]]:
    """Return up to `beams` captions for each image, best first. One that ends leaves its beam."""
    width = options.beams
    shortlist = min(max(width, _GUIDED_SHORTLIST if guide else 1), len(symbols.banned))
    found: list[list[Hypothesis]] = [[] for _ in range(images)]
    rows = _Rows(torch.arange(images), symbols, options)
    while len(rows.owners):
        scores, tokens = rows.next_scores(step).topk(shortlist)
        parents = torch.arange(len(tokens)).repeat_interleave(tokens.shape[1])
        scores, tokens = scores.flatten().cpu(), tokens.flatten().cpu()
        owners = rows.owners[parents]
        terms = torch.zeros(len(tokens))
        if guide:
            terms = guide(owners, torch.cat([rows.tokens[parents], tokens[:, None]], dim=1))
        room = torch.tensor([width - len(captions) for captions in found])
        kept = _best_of_each(owners, rows.merits(parents, scores) + terms, room)
        rows.extend(parents[kept], tokens[kept], scores[kept], found, terms[kept])
    return [sorted(captions, reverse=True) for captions in found]


@torch.no_grad()
def sample(
    step: Step, seeds: Sequence[Sequence[int]], symbols: VocabularyInfo, options: DecodingOptions
) -> list[list[Hypothesis]]:
    """Draw a caption for each of each image's seeds, and put the likeliest first."""
    found: list[list[Hypothesis]] = [[] for _ in seeds]
    rows = _Rows(
        torch.tensor([image for image, own in enumerate(seeds) for _ in own]), symbols, options
    )
    device = symbols.banned.device
    generators = [torch.Generator(device).manual_seed(seed) for own in seeds for seed in own]
    while generators:
        scores = rows.next_scores(step)
        # Gumbel's trick: unlike a point on the cumulative sum, it is not swayed by the rounding
        # that differs from batch to batch.
        draws = [torch.rand(scores.shape[1], generator=own, device=device) for own in generators]
        noise = -torch.stack(draws).clamp(min=1e-20).log().neg().log()
        tokens = (_likeliest(scores / options.temperature, options) + noise).argmax(dim=1)
        chosen = scores.gather(1, tokens[:, None])[:, 0]
        rows.extend(torch.arange(len(tokens)), tokens.cpu(), chosen.cpu(), found)
        generators = [generators[row] for row in rows.parents.tolist()]
    return [sorted(captions, reverse=True) for captions in found]


class _Rows:
    """The unfinished captions of a batch, which all have one length."""

    def __init__(self, owners: Tensor, symbols: VocabularyInfo, options: DecodingOptions) -> None:
        self._symbols = symbols
        self._options = options
        self.owners = self.parents = owners
        self.tokens = owners.new_empty(len(owners), 0)
        self.totals = torch.zeros(len(owners))

    def next_scores(self, step: Step) -> Tensor:
        """Return each next token's log-probability, after the penalties and bans."""
        symbols, options = self._symbols, self._options
        tokens = self.tokens.to(symbols.banned.device)
        length = tokens.shape[1]
        last = tokens[:, -1] if length else tokens.new_full([len(tokens)], symbols.start)
        scores = step(self.parents.to(tokens.device), last).float().log_softmax(dim=1)
        scores.scatter_(1, tokens, scores.gather(1, tokens) * options.repetition_penalty)
        ending = scores[:, symbols.end].clone()
        scores.masked_fill_(symbols.banned, -math.inf)
        if 0 < (size := options.no_repeat_ngram) <= length:
            ngrams = tokens.unfold(1, size, 1)
            begun = (ngrams[..., :-1] == tokens[:, None, length - size + 1 :]).all(dim=2)
            scores[begun.nonzero()[:, 0], ngrams[..., -1][begun]] = -math.inf
        wordless = ~symbols.wordy[tokens].any(dim=1)
        if length + 1 == options.max_tokens:
            scores.masked_fill_(wordless[:, None] & ~symbols.wordy, -math.inf)
        scores[:, symbols.end] = -math.inf
        stuck = scores.amax(dim=1).isinf()
        may_end = stuck | (~wordless & (length >= options.min_tokens))
        scores[:, symbols.end] = ending.masked_fill(~may_end, -math.inf)
        return scores

    def merits(self, parents: Tensor, scores: Tensor) -> Tensor:
        """Return what these rows would score with one more token."""
        divisor: float = (self.tokens.shape[1] + 1) ** self._options.length_penalty
        return (self.totals[parents] + scores) / divisor

    def extend(
        self,
        parents: Tensor,
        tokens: Tensor,
        scores: Tensor,
        found: list[list[Hypothesis]],
        terms: Tensor | float = 0.0,
    ) -> None:
        """Add the tokens to their parents, and move the captions that end to `found`."""
        owners, totals = self.owners[parents], self.totals[parents] + scores
        captions = torch.cat([self.tokens[parents], tokens[:, None]], dim=1)
        length = captions.shape[1]
        ended = (tokens == self._symbols.end) | (length == self._options.max_tokens)
        merits = self.merits(parents, scores) + terms
        for row in ended.nonzero()[:, 0].tolist():
            found[int(owners[row])].append(Hypothesis(float(merits[row]), captions[row].tolist()))
        self.owners, self.parents = owners[~ended], parents[~ended]
        self.tokens, self.totals = captions[~ended], totals[~ended]


def _best_of_each(owners: Tensor, scores: Tensor, room: Tensor) -> Tensor:
    """Return the positions of each owner's best finite scores, as many as it has room for."""
    order = scores.argsort(descending=True, stable=True)
    order = order[owners[order].argsort(stable=True)]
    grouped = owners[order]
    ranks = torch.arange(len(order)) - torch.searchsorted(grouped, grouped)
    return order[(ranks < room[grouped]) & scores[order].isfinite()]


def _likeliest(scores: Tensor, options: DecodingOptions) -> Tensor:
    """Ban all but the top k tokens, and then all but the nucleus."""
    if options.top_k is not None:
        least = scores.topk(min(options.top_k, scores.shape[1])).values[:, -1:]
        scores = scores.masked_fill(scores < least, -math.inf)
    if options.top_p is not None and options.top_p < 1:
        ranked = scores.sort(dim=1, descending=True).values
        short = (ranked.softmax(dim=1).cumsum(dim=1)[:, :-1] < options.top_p).sum(1, keepdim=True)
        scores = scores.masked_fill(scores < ranked.gather(1, short), -math.inf)
    return scores
