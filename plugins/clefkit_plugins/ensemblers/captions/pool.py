"""One image's captions, each of which is a candidate and also a vote on what the reference is."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from clefkit.api import Predictions
from clefkit_plugins.ensemblers.captions.splices import splices
from clefkit_plugins.metrics.rouge import Rouge1

Floats: TypeAlias = NDArray[np.float64]
Votes: TypeAlias = Mapping[str, float]
"""Distinct captions with their shares, which are above 0 and sum to 1."""

_DONORS = 40
_SPLICES_KEPT = 10


class Pool:
    """Blank captions are left out, unless there is no other."""

    def __init__(self, offers: Sequence[Sequence[str]]) -> None:
        """Take each member's captions."""
        self.size = sum(map(len, offers))
        counts = [Counter(filter(str.strip, offer)) for offer in offers]
        if not any(counts):
            counts = [Counter([""]) for _ in offers]
        self.captions = list(dict.fromkeys(caption for own in counts for caption in own))
        times = np.array([[own[caption] for own in counts] for caption in self.captions])
        self.shares: Floats = times / times.sum(axis=0).clip(min=1)
        """How each member's one vote is spread over its captions, as captions by members."""

    def votes(self, weights: Sequence[float]) -> Votes:
        """Merge the members' votes. If all with a weight are blank, the others count equally."""
        merged = self.shares @ np.array(weights)
        if not merged.any():
            merged = self.shares.sum(axis=1)
        pairs = zip(self.captions, (merged / merged.sum()).tolist(), strict=True)
        return {caption: share for caption, share in pairs if share}


def pools(members: Sequence[Predictions[Any]]) -> Iterator[Pool]:
    """Yield each image's pool. A member without candidates offers its one label."""
    offers = [one.candidates or [[label] for label in one.labels] for one in members]
    return map(Pool, zip(*offers, strict=True))


def best_by_rouge(captions: Sequence[str], votes: Votes, count: int) -> list[str]:
    """Return the captions with the best expected ROUGE-1, which is the quickest guide."""
    expected = Rouge1().table(captions, list(votes)) @ np.array(list(votes.values()))
    return [captions[at] for at in np.argsort(-expected, kind="stable")[:count]]


def with_splices(captions: Sequence[str], votes: Votes, rounds: int) -> list[str]:
    """In each round, splice the best caption so far with the runners-up, and add the best."""
    if not rounds:
        return list(captions)
    donors = best_by_rouge(captions, votes, _DONORS)
    best, found = donors[0], dict.fromkeys(captions)
    for _ in range(rounds):
        new = dict.fromkeys([best, *(one for donor in donors for one in splices(best, donor))])
        kept = best_by_rouge(list(new), votes, _SPLICES_KEPT)
        found |= dict.fromkeys(kept)
        if kept[0] == best:
            break
        best = kept[0]
    return list(found)


def thinned(votes: Votes, most: int) -> Votes:
    """Return at most this many voters, taken at even steps through the sum of the shares."""
    if len(votes) <= most:
        return votes
    voters = list(votes)
    drawn = np.cumsum(list(votes.values())).searchsorted((np.arange(most) + 0.5) / most)
    return {voters[at]: times / most for at, times in Counter(drawn.tolist()).items()}
