"""BERTScore's arithmetic (Zhang et al., 2020), over any number of pairs in bounded memory."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Self

import torch
from torch import Tensor

from clefkit.api import Reporter
from clefkit_plugins.metrics.bertscore.encoder import TokenEncoder, Tokens
from clefkit_plugins.metrics.bertscore.token_cache import TokenCache

Pair = tuple[Tokens, Tokens]
"""A candidate and its reference."""

# The tokens of one group of pairs, and again of those kept for later groups: 270 MB at width 1,024.
_TOKENS_IN_MEMORY = 65_536


class TokenWeights:
    """How much each token counts in its text's mean."""

    def __init__(self, weights: dict[int, float], others: float) -> None:
        self._weights = weights
        self._others = others

    @classmethod
    def equal(cls, encoder: TokenEncoder) -> Self:
        return cls(dict.fromkeys(encoder.markers, 0.0), 1.0)

    @classmethod
    def idf(cls, references: Sequence[Tokens]) -> Self:
        counts = Counter(token for text in references for token in set(text))
        total = len(references) + 1
        weights = {token: math.log(total / (count + 1)) for token, count in counts.items()}
        return cls(weights, math.log(total))

    def of(self, text: Tokens) -> list[float]:
        return [self._weights.get(token, self._others) for token in text]


def greedy_f1(pair: Pair, vectors: dict[Tokens, Tensor], weights: TokenWeights) -> float:
    """Match each token with the other text's closest. A text with no weight at all scores 0."""
    candidate, reference = pair
    with torch.autocast("cpu", enabled=False):
        cosines = vectors[candidate] @ vectors[reference].T
    precision = _mean(cosines.amax(dim=1).tolist(), weights.of(candidate))
    recall = _mean(cosines.amax(dim=0).tolist(), weights.of(reference))
    return 2 * precision * recall / (precision + recall) if precision + recall else 0.0


def score_pairs(
    pairs: Iterable[Pair],
    encoder: TokenEncoder,
    weights: TokenWeights,
    reporter: Reporter,
    cache: TokenCache | None = None,
) -> dict[Pair, float]:
    """Return the F1 of each distinct pair. A `cache` must have been opened for the references."""
    # This order puts the uses of a candidate together, and candidates of one length in one batch.
    groups = list(_groups(sorted(set(pairs), key=lambda pair: (len(pair[0]), pair))))
    references = {reference for group in groups for _, reference in group}
    texts = [_texts(group) for group in groups]
    last_use = {text: index for index, some in enumerate(texts) for text in some}
    scores: dict[Pair, float] = {}
    vectors: dict[Tokens, Tensor] = {}
    with reporter.progress("BERTScore", sum(map(len, texts))) as advance:
        for index, (group, needed) in enumerate(zip(groups, texts, strict=True)):
            new = [text for text in needed if text not in vectors]
            advance(len(needed) - len(new))
            # The two sides share no batch, so what is cached cannot change a candidate's rounding.
            vectors |= _cached([one for one in new if one in references], encoder, cache, advance)
            vectors |= encoder.encode([one for one in new if one not in references], advance)
            scores |= {pair: greedy_f1(pair, vectors, weights) for pair in group}
            latest_first = dict.fromkeys([group[-1][0], *reversed(vectors)])
            kept = _within_memory(text for text in latest_first if last_use[text] > index)
            vectors = {text: vectors[text] for text in kept}
    return scores


def _cached(
    texts: Sequence[Tokens],
    encoder: TokenEncoder,
    cache: TokenCache | None,
    advance: Callable[[int], None],
) -> dict[Tokens, Tensor]:
    if cache is None:
        return encoder.encode(texts, advance)
    found = {text: vectors for text in texts if (vectors := cache.read(text)) is not None}
    advance(len(found))
    fresh = encoder.encode([text for text in texts if text not in found], advance)
    for text, vectors in fresh.items():
        cache.write(text, vectors)
    return found | fresh


def _groups(pairs: Iterable[Pair]) -> Iterator[list[Pair]]:
    group: list[Pair] = []
    seen: set[Tokens] = set()
    size = 0
    for pair in pairs:
        group.append(pair)
        size += sum(map(len, set(pair) - seen))
        seen.update(pair)
        if size >= _TOKENS_IN_MEMORY:
            yield group
            group, seen, size = [], set(), 0
    if group:
        yield group


def _texts(pairs: Iterable[Pair]) -> list[Tokens]:
    return list(dict.fromkeys(text for pair in pairs for text in pair))


def _within_memory(texts: Iterable[Tokens]) -> Iterator[Tokens]:
    room = _TOKENS_IN_MEMORY
    for text in texts:
        if (room := room - len(text)) < 0:
            return
        yield text


def _mean(values: Sequence[float], weights: Sequence[float]) -> float:
    total = sum(weights)
    weighted = sum(value * weight for value, weight in zip(values, weights, strict=True))
    return weighted / total if total else 0.0
