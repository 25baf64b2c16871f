"""The pool of one image's captions: candidates, pseudo-references, and splices of candidates."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from clefkit.api import Predictions
from clefkit_plugins.metrics.overlap import Rouge1

Floats: TypeAlias = NDArray[np.float64]
Members: TypeAlias = Sequence[Predictions[Any]]
References: TypeAlias = Mapping[str, float]
"""Pseudo-references: distinct captions with probabilities, which are above 0 and sum to 1."""

_PARTNERS = 40
_KEPT_PER_ROUND = 10
_BRACKET_DEPTH = {"(": 1, "[": 1, ")": -1, "]": -1}


class Pool:
    """The members' distinct captions. Blank captions are left out, unless all are blank."""

    def __init__(self, by_member: Sequence[Sequence[str]]) -> None:
        self.size = sum(map(len, by_member))
        counters = [Counter(filter(str.strip, captions)) for captions in by_member]
        if not any(counters):
            counters = [Counter([""]) for _ in by_member]
        self.captions = list(dict.fromkeys(caption for counter in counters for caption in counter))
        counts = np.array([[counter[caption] for counter in counters] for caption in self.captions])
        self.frequencies: Floats = counts / counts.sum(axis=0).clip(min=1)
        """Each caption's relative frequency in each member. Shape: (captions, members)."""

    def pseudo_references(self, member_weights: Sequence[float]) -> References:
        """Mix the members' frequencies, equally if every member with a weight is blank."""
        mixed = self.frequencies @ np.array(member_weights)
        if not mixed.any():
            mixed = self.frequencies.sum(axis=1)
        pairs = zip(self.captions, (mixed / mixed.sum()).tolist(), strict=True)
        return {caption: probability for caption, probability in pairs if probability}


def pools(members: Members) -> Iterator[Pool]:
    """Yield each image's pool. A member without candidates contributes its one caption."""
    candidates = [member.candidates or [[label] for label in member.labels] for member in members]
    return map(Pool, zip(*candidates, strict=True))


def best_by_rouge(candidates: Sequence[str], references: References, count: int) -> list[str]:
    """Return the `count` candidates with the best expected ROUGE-1, the fastest utility."""
    expected = Rouge1().table(candidates, list(references)) @ np.array(list(references.values()))
    return [candidates[at] for at in np.argsort(-expected, kind="stable")[:count]]


def subsample(references: References, limit: int) -> References:
    """Keep at most `limit` references, taken at even steps of their cumulative probability."""
    if len(references) <= limit:
        return references
    captions = list(references)
    drawn = np.cumsum(list(references.values())).searchsorted((np.arange(limit) + 0.5) / limit)
    return {captions[at]: count / limit for at, count in Counter(drawn.tolist()).items()}


def with_splices(candidates: Sequence[str], references: References, rounds: int) -> list[str]:
    """In each round, splice the best caption so far with the top candidates, and add the best."""
    if not rounds:
        return list(candidates)
    partners = best_by_rouge(candidates, references, _PARTNERS)
    best, extended = partners[0], dict.fromkeys(candidates)
    for _ in range(rounds):
        new = dict.fromkeys([best, *(text for other in partners for text in splices(best, other))])
        kept = best_by_rouge(list(new), references, _KEPT_PER_ROUND)
        extended |= dict.fromkeys(kept)
        if kept[0] == best:
            break
        best = kept[0]
    return list(extended)


def splices(first: str, second: str) -> Iterator[str]:
    """Swap the captions' endings at each bigram that they share, other than an opening bigram.

    Every trigram of a splice therefore occurs in one of the two captions.
    """
    a, b = first.split(), second.split()
    position_in_b = {bigram: j for j, bigram in enumerate(pairwise(b)) if j}
    for i, bigram in enumerate(pairwise(a)):
        if i and (j := position_in_b.get(bigram)):
            for words in (a[:i] + b[j:], b[:j] + a[i:]):
                if not _repeats_a_bigram(words) and _brackets_balance(text := " ".join(words)):
                    yield text


def _repeats_a_bigram(words: list[str]) -> bool:
    bigrams = list(pairwise(word.lower().strip(".,;:()[]") for word in words))
    return len(set(bigrams)) < len(bigrams)


def _brackets_balance(text: str) -> bool:
    depths = list(accumulate((_BRACKET_DEPTH[c] for c in text if c in _BRACKET_DEPTH), initial=0))
    return min(depths) == depths[-1] == 0
