"""One threshold for all concepts, or one for each.

Throughout, an image keeps its `fewest` highest-scoring concepts whatever the thresholds are.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from clefkit.api.decisions.f1 import f1_from_counts
from clefkit.api.decisions.ranking import cuis_at, gold_sizes, row_blocks, top_columns
from clefkit.api.records import Concepts, ConceptScores, multi_hot

_STEP = 0.01


def threshold_grid(lowest: float, highest: float) -> NDArray[np.float64]:
    return np.linspace(lowest, highest, round((highest - lowest) / _STEP) + 1).round(6)


def search_threshold(
    scores: ConceptScores, gold: Sequence[Concepts], grid: NDArray[np.float64], fewest: int
) -> float:
    """Return the threshold with the best mean F1. If several tie, return the middle one."""
    means = threshold_curve(scores, gold, grid, fewest)
    best = grid[means == means.max()]
    return float(best[len(best) // 2])


def threshold_curve(
    scores: ConceptScores, gold: Sequence[Concepts], grid: NDArray[np.float64], fewest: int
) -> NDArray[np.float64]:
    """Return the mean F1 at each threshold of an ascending grid."""
    steps, sizes = grid.astype(np.float32), gold_sizes(gold)
    f1 = np.empty((len(grid), len(gold)))
    for block in row_blocks(len(gold)):
        values = _force_top(scores.values[block], fewest)
        # Few scores pass the lowest threshold, so the search needs only those.
        rows, columns = np.nonzero(values > steps[0])
        correct = multi_hot(gold[block], scores.concepts)[rows, columns]
        last_passed = np.searchsorted(steps, values[rows, columns]) - 1
        shape = (len(grid), len(values))
        predicted = _count_passing(last_passed, rows, shape)
        hits = _count_passing(last_passed[correct], rows[correct], shape)
        f1[:, block] = f1_from_counts(hits, predicted, sizes[block])
    means: NDArray[np.float64] = f1.mean(axis=1)
    return means


def search_per_label(
    scores: ConceptScores,
    gold: Sequence[Concepts],
    grid: NDArray[np.float64],
    fewest: int,
    *,
    start: float,
    shrinkage: float,
) -> dict[str, float]:
    """Tune one concept's threshold at a time, commonest first. Return those that raise F1."""
    values, sizes = _force_top(scores.values, fewest), gold_sizes(gold)
    truth, chosen = multi_hot(gold, scores.concepts), values > np.float32(start)
    predicted, hits = chosen.sum(axis=1), (chosen & truth).sum(axis=1)
    support = (chosen | truth).sum(axis=0)
    # Among equally good thresholds, `argmax` then takes the shortest move.
    grid = grid[np.argsort(np.abs(grid - start), kind="stable")]
    moved = {}
    for column in np.argsort(-support, kind="stable")[: np.count_nonzero(support)]:
        rows = np.flatnonzero(values[:, column] > np.float32(min(start, grid.min())))
        value, correct, before = values[rows, column], truth[rows, column], chosen[rows, column]
        other_hits, others = hits[rows] - (before & correct), predicted[rows] - before
        gains = f1_from_counts(other_hits + correct, others + 1, sizes[rows])
        gains -= f1_from_counts(other_hits, others, sizes[rows])
        best = grid[np.where(value > grid.astype(np.float32)[:, None], gains, 0).sum(1).argmax()]
        step_size = support[column] / (support[column] + shrinkage)
        threshold = round(float(start + step_size * (best - start)), 6)
        after = value > np.float32(threshold)
        if gains[after].sum() > gains[before].sum():
            moved[scores.concepts[column]] = threshold
            hits[rows], predicted[rows] = other_hits + (after & correct), others + after
    return moved


def concepts_above(scores: ConceptScores, thresholds: ArrayLike, fewest: int) -> Iterator[Concepts]:
    """Yield each image's concepts that score above their thresholds, highest first."""
    limits = np.asarray(thresholds, dtype=np.float32)
    for block in row_blocks(len(scores.values)):
        values = scores.values[block]
        for row, chosen in zip(values, _force_top(values, fewest) > limits, strict=True):
            columns = np.flatnonzero(chosen)
            yield cuis_at(scores.concepts, columns[np.argsort(-row[columns], kind="stable")])


def _force_top(values: NDArray[np.float32], fewest: int) -> NDArray[np.float32]:
    """Return the scores with each row's `fewest` highest raised above every threshold."""
    if not fewest:
        return values
    forced = values.copy()
    np.put_along_axis(forced, top_columns(values, fewest), np.inf, axis=1)
    return forced


def _count_passing(
    last_passed: NDArray[np.intp], rows: NDArray[np.intp], shape: tuple[int, int]
) -> NDArray[np.intp]:
    """Count the scores that pass, for each threshold and image: shape (thresholds, images)."""
    counts = np.bincount(last_passed * shape[1] + rows, minlength=shape[0] * shape[1])
    return counts.reshape(shape)[::-1].cumsum(axis=0)[::-1]
