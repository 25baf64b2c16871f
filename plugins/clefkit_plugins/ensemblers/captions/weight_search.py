"""Tunes the weights of terms whose sum chooses one candidate for each image."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from clefkit_plugins.ensemblers.captions.pool import Floats, Pool
from clefkit_plugins.ensemblers.captions.utility import winner
from clefkit_plugins.ensemblers.concepts.selection import clear_winner
from clefkit_plugins.metrics.rouge import Rouge1

_STEPS = 2.0 ** np.arange(-4, 3)
_SWEEPS = 3
_MEMBER_WEIGHTS = (0, 0.25, 0.5, 1, 2, 4)


class Trials:
    """For each tune image: its terms, as candidates by terms, and each candidate's true worth."""

    def __init__(self) -> None:
        self._images: list[tuple[Floats, Floats]] = []

    def add(self, terms: Floats, worth: Floats) -> None:
        self._images.append((terms, worth))

    def outcome(self, weights: Floats) -> Floats:
        """Return the worth of each image's chosen candidate."""
        return np.array([worth[winner(terms @ weights)] for terms, worth in self._images])

    def grid(self, start: Floats, term: int, *, signed: bool = False) -> list[float]:
        """Return weights at which a term sways the choice from a little to more than all else."""
        whole = np.mean([(terms @ start).std() for terms, _ in self._images])
        own = np.mean([terms[:, term].std() for terms, _ in self._images])
        if own < 1e-9:
            return []
        steps = _STEPS * (whole / own if whole > 1e-9 else 1)
        return [0.0, *(float(f"{one:.2g}") for one in (*steps, *(-steps if signed else ())))]

    def search(self, start: Floats, grids: Mapping[int, Sequence[float]], *, core: int) -> Floats:
        """Move one weight at a time, where that gains more than a paired standard error.

        Of the first `core` terms, one always keeps a weight.
        """
        weights = start
        for _ in range(_SWEEPS):
            before = weights
            for term, grid in grids.items():
                moves = [np.where(np.arange(len(start)) == term, one, weights) for one in grid]
                tried = {str(one): one for one in (weights, *moves) if one[:core].any()}
                outcomes = {name: self.outcome(one) for name, one in tried.items()}
                weights = tried[clear_winner(outcomes)]
            if weights is before:
                break
        return weights


def learn_votes(pools: Iterable[Pool], members: int, gold: Sequence[str]) -> list[float]:
    """Weigh the members by how well their votes choose, under ROUGE-1 as it needs no shortlist."""
    trials = Trials()
    for pool, reference in zip(pools, gold, strict=True):
        table = Rouge1().table(pool.captions, [*pool.captions, reference])
        trials.add(table[:, :-1] @ pool.shares, table[:, -1].copy())
    grids = dict.fromkeys(range(members), _MEMBER_WEIGHTS)
    return list(map(float, trials.search(np.ones(members), grids, core=members)))
