"""New candidates that begin as one caption and end as another."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

from clefkit_plugins.ensemblers.captions.pool import References, best_by_rouge

_PARTNERS = 40
_KEPT_PER_ROUND = 10
_BRACKET_DEPTH = {"(": 1, "[": 1, ")": -1, "]": -1}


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
