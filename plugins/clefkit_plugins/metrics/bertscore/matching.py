"""BERTScore's greedy matching of tokens, over any number of pairs in bounded memory."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from clefkit.api import Evaluation, Reporter, UnavailableError
from clefkit_plugins.metrics.bertscore.encoder import TokenEncoder, Tokens
from clefkit_plugins.metrics.cache import VectorCache
from clefkit_plugins.metrics.text import clean

Pair = tuple[Tokens, Tokens]
"""A candidate and its reference."""

# Tokens in one group of pairs: 270 MB at width 1,024. As many again are kept for later groups.
_TOKENS_IN_MEMORY = 65_536


@dataclass
class TokenWeights:
    """How much each token counts in its text's mean."""

    by_token: dict[int, float]
    default: float

    def of(self, text: Tokens) -> list[float]:
        return [self.by_token.get(token, self.default) for token in text]


def idf_weights(references: Sequence[Tokens]) -> TokenWeights:
    counts = Counter(token for text in references for token in set(text))
    total = len(references) + 1
    weights = {token: math.log(total / (count + 1)) for token, count in counts.items()}
    return TokenWeights(weights, math.log(total))


def greedy_f1(pair: Pair, vectors: dict[Tokens, Tensor], weights: TokenWeights) -> float:
    """Match each token with the other text's closest. A text with no weight at all scores 0."""
    candidate, reference = pair
    with torch.autocast("cpu", enabled=False):
        cosines = vectors[candidate] @ vectors[reference].T
    precision = _mean(cosines.amax(dim=1).tolist(), weights.of(candidate))
    recall = _mean(cosines.amax(dim=0).tolist(), weights.of(reference))
    return 2 * precision * recall / (precision + recall) if precision + recall else 0.0


class BertScorer:
    """A loaded encoder and its token weights: idf over `corpus`, or equal without one."""

    def __init__(
        self, encoder: TokenEncoder, corpus: Sequence[str] | None, cache_gb: float, revision: int
    ) -> None:
        self._encoder, self._cache_gb, self._idf = encoder, cache_gb, corpus is not None
        self._fingerprint = f"{revision}:{encoder.fingerprint}"
        if corpus is None:
            self._weights = TokenWeights(dict.fromkeys(encoder.special_tokens, 0.0), 1.0)
        else:
            references = encoder.tokenize(map(clean, corpus))
            if len(references) == 1:
                raise UnavailableError(
                    "With idf, BERTScore weighs tokens by their rarity, so it needs several "
                    "images. Score more at once, or pass idf=false."
                )
            self._weights = idf_weights(references)

    def compare(self, evaluation: Evaluation[str], reporter: Reporter) -> list[float]:
        encoder = self._encoder
        candidates = encoder.tokenize(map(clean, evaluation.predicted))
        references = encoder.tokenize(map(clean, evaluation.gold))
        pairs = list(zip(candidates, references, strict=True))
        nonempty = [pair for pair in pairs if encoder.empty not in pair]

        def warn(count: int, problem: str) -> None:
            if count:
                reporter.warn(f"BERTScore: in {count:,} of {len(pairs):,} pairs, {problem}.")

        rows = zip(evaluation.predicted, evaluation.gold, strict=True)
        warn(
            len(pairs) - len(nonempty) - sum(row == ("", "") for row in rows),  # Those score 1.
            "a text is empty after cleaning, so the pair scores 0",
        )
        if self._idf:
            warn(
                sum(not all(any(self._weights.of(text)) for text in pair) for pair in nonempty),
                "a text has only tokens that are in every reference, so with idf the pair scores "
                "0. Score more images at once, or pass idf=false",
            )
        warn(
            sum(max(map(len, pair)) >= encoder.max_tokens for pair in nonempty),
            f"a text reaches the limit of {encoder.max_tokens:,} tokens, and is truncated there",
        )

        file = _cache_file(evaluation.cache) if evaluation.cache and self._cache_gb else None
        max_bytes = int(self._cache_gb * 1e9)
        cache = VectorCache(file, max_bytes, self._fingerprint, references, reporter)
        with closing(cache):
            scores = self._score(nonempty, cache, reporter)
        if cache.is_full:
            reporter.note(
                f"The cache in {evaluation.cache} is full at {self._cache_gb:g} GB, so some "
                "references will be encoded again next time. Raise cache_gb to keep them all."
            )
        return [scores.get(pair, 0.0) for pair in pairs]

    def _score(
        self, pairs: Iterable[Pair], cache: VectorCache[Tokens], reporter: Reporter
    ) -> dict[Pair, float]:
        # This order puts the uses of a candidate together, and candidates of one length in a batch.
        groups = list(_groups(sorted(set(pairs), key=lambda pair: (len(pair[0]), pair))))
        references = {reference for group in groups for _, reference in group}
        texts = [dict.fromkeys(text for pair in group for text in pair) for group in groups]
        last_use = {text: index for index, needed in enumerate(texts) for text in needed}
        scores: dict[Pair, float] = {}
        vectors: dict[Tokens, Tensor] = {}
        with reporter.progress("BERTScore", sum(map(len, texts))) as advance:
            for index, (group, needed) in enumerate(zip(groups, texts, strict=True)):
                new = [text for text in needed if text not in vectors]
                advance(len(needed) - len(new))
                # Separate batches, so that what is cached cannot change a candidate's rounding.
                vectors |= self._cached([one for one in new if one in references], cache, advance)
                candidates = [one for one in new if one not in references]
                vectors |= self._encoder.encode(candidates, advance)
                scores |= {pair: greedy_f1(pair, vectors, self._weights) for pair in group}
                latest_first = dict.fromkeys([group[-1][0], *reversed(vectors)])
                kept = _within_memory(text for text in latest_first if last_use[text] > index)
                vectors = {text: vectors[text] for text in kept}
        return scores

    def _cached(
        self, texts: Sequence[Tokens], cache: VectorCache[Tokens], advance: Callable[[int], None]
    ) -> dict[Tokens, Tensor]:
        """Return the embeddings of `texts`, encoding and storing those that the cache lacks."""
        stored = cache.read(texts)
        found = {text: torch.tensor(flat).view(len(text), -1) for text, flat in stored.items()}
        advance(len(found))
        encoded = self._encoder.encode([text for text in texts if text not in found], advance)
        cache.write({text: vectors.numpy() for text, vectors in encoded.items()})
        return found | encoded


def _cache_file(folder: Path) -> Path:
    # Release 0.1.0 kept a file for each reference, gigabytes in all, which nothing else removes.
    with suppress(OSError):
        for obsolete in [*folder.glob("*.vectors"), folder / "writer.lock"]:
            obsolete.unlink(missing_ok=True)
    return folder / "references.sqlite"


def _groups(pairs: Iterable[Pair]) -> Iterator[list[Pair]]:
    """End a group once its distinct texts reach the memory budget."""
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
