"""Coordinate ascent on the weights of the terms whose sum ranks an image's candidates."""

from collections.abc import Mapping, Sequence

import numpy as np

from clefkit_plugins.ensemblers.captions.pool import Floats, Members, pools
from clefkit_plugins.ensemblers.captions.utility import first_argmax
from clefkit_plugins.ensemblers.concepts.selection import clear_winner
from clefkit_plugins.metrics.rouge import Rouge1

_SCALES = 2.0 ** np.arange(-4, 3)
_SWEEPS = 3
_MEMBER_WEIGHTS = (0, 0.25, 0.5, 1, 2, 4)

TuneSet = Sequence[tuple[Floats, Floats]]
"""For each tune image: the terms, shaped (candidates, terms), and the candidates' true scores."""


def chosen_scores(tune: TuneSet, weights: Floats) -> Floats:
    """Return the true score of the candidate that these weights choose for each image."""
    return np.array([scores[first_argmax(terms @ weights)] for terms, scores in tune])


def grid(tune: TuneSet, start: Floats, term: int, *, signed: bool = False) -> list[float]:
    """Return 0, and weights that give a term from 1/16 to 4 times the spread of the whole sum."""
    sum_spread = np.mean([(terms @ start).std() for terms, _ in tune])
    term_spread = np.mean([terms[:, term].std() for terms, _ in tune])
    if term_spread < 1e-9:
        return []
    steps = _SCALES * (sum_spread / term_spread if sum_spread > 1e-9 else 1)
    return [0.0, *(float(f"{step:.2g}") for step in (*steps, *(-steps if signed else ())))]


def ascend(tune: TuneSet, start: Floats, grids: Mapping[int, Sequence[float]], main: int) -> Floats:
    """Move one weight at a time, where the gain exceeds the paired standard error.

    At least one of the first `main` terms keeps a weight other than 0.
    """
    weights = start
    for _ in range(_SWEEPS):
        before = weights
        for term, values in grids.items():
            moves = [np.where(np.arange(len(start)) == term, value, weights) for value in values]
            tried = {str(move): move for move in (weights, *moves) if move[:main].any()}
            scores = {name: chosen_scores(tune, move) for name, move in tried.items()}
            weights = tried[clear_winner(scores)]
        if weights is before:
            break
    return weights


def learn_member_weights(members: Members, gold: Sequence[str]) -> list[float]:
    """Weight the members as sources of pseudo-references, by ROUGE-1: it needs no shortlist."""
    tune = []
    for pool, reference in zip(pools(members), gold, strict=True):
        table = Rouge1().table(pool.captions, [*pool.captions, reference])
        tune.append((table[:, :-1] @ pool.frequencies, table[:, -1].copy()))
    grids = dict.fromkeys(range(len(members)), _MEMBER_WEIGHTS)
    return list(map(float, ascend(tune, np.ones(len(members)), grids, main=len(members))))
