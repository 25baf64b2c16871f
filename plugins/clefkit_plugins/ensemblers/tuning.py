"""Tunes the weights of a sum of cheap terms, so that the captions it chooses score best on a goal.

The goal may be slow: it scores only the captions that some weights choose, and each of them once.
"""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np

from clefkit.api import Example, Reporter, clear_winner
from clefkit_plugins.ensemblers.pool import Floats
from clefkit_plugins.ensemblers.utility import PairScorer, ScoredCandidates, first_argmax

_SCALES = 2.0 ** np.arange(-4, 3)
_SWEEPS = 3

TuneSet: TypeAlias = Sequence[ScoredCandidates]
"""Each tune image's candidates, with their terms."""


class Goal:
    """A weighted sum of metrics, against the gold captions of `examples`."""

    def __init__(self, scorers: Mapping[PairScorer, float], examples: Sequence[Example]) -> None:
        self._scorers, self._examples = scorers, examples
        self._known: dict[tuple[int, str], float] = {}

    def of_choices(self, tune: TuneSet, tried: Sequence[Floats]) -> Floats:
        """Score the captions that each of the `tried` weights choose. Shape: (tried, images)."""
        chosen = [
            [(row, texts[first_argmax(terms @ weights)]) for row, (texts, terms) in enumerate(tune)]
            for weights in tried
        ]
        if new := sorted({pair for pairs in chosen for pair in pairs} - self._known.keys()):
            images, captions = [self._examples[row] for row, _ in new], [text for _, text in new]
            gold = [image.caption for image in images]
            parts = (w * one.pairs(images, captions, gold) for one, w in self._scorers.items())
            self._known.update(zip(new, sum(parts, np.zeros(len(new))), strict=True))
        return np.array([[self._known[pair] for pair in pairs] for pairs in chosen])


def grid(tune: TuneSet, start: Floats, term: int, *, signed: bool = False) -> list[float]:
    """Return 0, and weights that give a term from 1/16 to 4 times the spread of the whole sum."""
    sum_spread = np.mean([(terms @ start).std() for _, terms in tune])
    term_spread = np.mean([terms[:, term].std() for _, terms in tune])
    if term_spread < 1e-9:
        return []
    steps = _SCALES * (sum_spread / term_spread if sum_spread > 1e-9 else 1)
    return [0.0, *(float(f"{step:.2g}") for step in (*steps, *(-steps if signed else ())))]


def ascend(
    tune: TuneSet,
    goal: Goal,
    start: Floats,
    grids: Mapping[int, Sequence[float]],
    main: int,
    reporter: Reporter,
) -> Floats:
    """Move one weight at a time, where the gain exceeds the paired standard error.

    At least one of the first `main` terms keeps a weight other than 0.
    """
    weights = start
    for sweep in range(1, _SWEEPS + 1):
        before = weights
        with reporter.progress(f"consensus: tuning, sweep {sweep}", len(grids)) as advance:
            for term, values in grids.items():
                moves = [np.where(np.arange(len(start)) == term, new, weights) for new in values]
                tried = {str(move): move for move in (weights, *moves) if move[:main].any()}
                scores = goal.of_choices(tune, list(tried.values()))
                weights = tried[clear_winner(dict(zip(tried, scores, strict=True)))]
                advance(1)
        if np.array_equal(weights, before):
            break
    return weights
