"""New captions that begin as one caption and end as another."""

from collections.abc import Iterator
from itertools import accumulate, pairwise

_DEPTH = {"(": 1, "[": 1, ")": -1, "]": -1}


def splices(first: str, second: str) -> Iterator[str]:
    """Cross over, both ways, wherever the two share a pair of words after their first.

    Any three words in a row of a splice therefore stand so in one of the two.
    """
    ours, theirs = first.split(), second.split()
    places = {pair: at for at, pair in enumerate(pairwise(theirs)) if at}
    for at, pair in enumerate(pairwise(ours)):
        if at and (there := places.get(pair)):
            for words in (ours[:at] + theirs[there:], theirs[:there] + ours[at:]):
                if not _repeats_a_pair(words) and _closes_its_brackets(text := " ".join(words)):
                    yield text


def _repeats_a_pair(words: list[str]) -> bool:
    pairs = list(pairwise(word.lower().strip(".,;:()[]") for word in words))
    return len(set(pairs)) < len(pairs)


def _closes_its_brackets(text: str) -> bool:
    depths = list(accumulate((_DEPTH[mark] for mark in text if mark in _DEPTH), initial=0))
    return min(depths) == depths[-1] == 0
