"""Finds where to cut each image's ranked concepts: a threshold, a rank, or the best expected F1.

Whatever the cut, an image keeps its `fewest` highest-scoring concepts. If concepts are independent,
the set with the highest expected F1 is the k likeliest for some k: Ye et al., Optimizing
F-measures: a tale of two approaches, 2012.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from clefkit.api.f1 import f1_from_counts
from clefkit.api.records import MOST_CONCEPTS, Concepts, ConceptScores, multi_hot

_BLOCK_ROWS = 256


def row_blocks(rows: int) -> Iterator[slice]:
    """Split the rows into blocks, so that temporary arrays stay small."""
    return (slice(start, start + _BLOCK_ROWS) for start in range(0, rows, _BLOCK_ROWS))


def top_columns(values: NDArray[np.float32], count: int) -> NDArray[np.int64]:
    """Return the columns of each row's `count` highest values, best first. Ties go to the left."""
    width = values.shape[1]
    count = min(count, width)
    best = np.empty((len(values), count), dtype=np.int64)
    for rows in row_blocks(len(values) if count else 0):
        # How `argpartition` breaks ties depends on the processor. Non-negative floats sort as
        # their bits do, so one integer key can hold both the score and the column.
        bits = np.abs(values[rows], dtype=np.float32).view(np.int32).astype(np.int64)
        keys = np.arange(width) - (bits << 32)
        keys.partition(count - 1, axis=1)
        best[rows] = np.sort(keys[:, :count], axis=1) & 0xFFFFFFFF
    return best


def are_correct(
    scores: ConceptScores, columns: NDArray[np.int64], gold: Sequence[Concepts]
) -> NDArray[np.bool_]:
    return np.take_along_axis(multi_hot(gold, scores.concepts), columns, axis=1)


def search_top_k(scores: ConceptScores, gold: Sequence[Concepts], fewest: int) -> int:
    """Return the k, the same for all images, whose top k concepts give the best mean F1."""
    correct = are_correct(scores, top_columns(scores.values, MOST_CONCEPTS), gold)
    counts = np.arange(1, correct.shape[1] + 1)
    means = f1_from_counts(correct.cumsum(axis=1), counts, gold_sizes(gold)[:, None]).mean(axis=0)
    means[: min(max(fewest, 1), len(counts)) - 1] = -1
    return int(counts[means.argmax()])


def cuis_at(concepts: Concepts, columns: NDArray[np.int64]) -> Concepts:
    return tuple(concepts[column] for column in columns.tolist())


def gold_sizes(gold: Sequence[Concepts]) -> NDArray[np.int64]:
    """Count each image's gold concepts, including those with no score column: they cost recall."""
    return np.array([len(concepts) for concepts in gold], dtype=np.int64)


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


def fit_curve(values: NDArray[np.float32], correct: NDArray[np.bool_]) -> list[list[float]]:
    """Return the points [score, probability] of an isotonic regression on bins of scores.

    The curve need only rise, so it suits sigmoids, similarities and votes alike. Each bin holds
    equally many positives, because positives are scarce.
    """
    positives = np.sort(values[correct])
    bins = round(len(positives) ** (1 / 3))
    edges = np.unique(positives[np.arange(1, bins + 1) * len(positives) // (bins + 1)])
    bin_of = np.searchsorted(edges, values.ravel(), side="right")
    sums = [np.bincount(bin_of, weights) for weights in (None, values.ravel(), correct.ravel())]
    # Pool adjacent violators. A pool is (count, sum of scores, number of positives).
    pools: list[NDArray[np.float64]] = []
    for pool in np.column_stack(sums)[sums[0] > 0]:
        while pools and _point(pools[-1])[1] >= _point(pool)[1]:
            pool = pool + pools.pop()
        pools.append(pool)
    points = [_point(pool) for pool in pools]
    return points if points[0][0] == 0 else [[0.0, 0.0], *points]


def calibrated(values: NDArray[np.float32], curve: list[list[float]]) -> NDArray[np.float64]:
    scores, probabilities = np.transpose(curve)
    return np.asarray(np.interp(values, scores, probabilities))


def _point(pool: NDArray[np.float64]) -> list[float]:
    count, total, hits = pool.tolist()
    score = total / count
    # One pseudo-count at the mean score keeps a small bin from being overconfident.
    return [score, (hits + score) / (count + 1)]


_QUADRATURE_NODES = 32


def calibrate(scores: ConceptScores, gold: Sequence[Concepts]) -> dict[str, Any]:
    """Fit the calibration curve on the top scores, and count the gold concepts outside them."""
    columns = top_columns(scores.values, MOST_CONCEPTS)
    correct, sizes = are_correct(scores, columns, gold), gold_sizes(gold)
    return {
        "curve": fit_curve(np.take_along_axis(scores.values, columns, axis=1), correct),
        "unlisted": float((sizes - correct.sum(axis=1)).mean()),
        "may_be_empty": bool((sizes == 0).any()),
    }


def best_sets(
    scores: ConceptScores, calibration: Mapping[str, Any], fewest: int
) -> Iterator[Concepts]:
    # An empty set earns F1 only if the gold set is empty too, which most data sets never have.
    if not calibration["may_be_empty"]:
        fewest = max(fewest, 1)
    fewest = min(fewest, len(scores.concepts))
    for block in row_blocks(len(scores.values)):
        values = scores.values[block]
        columns = top_columns(values, MOST_CONCEPTS)
        probs = calibrated(np.take_along_axis(values, columns, axis=1), calibration["curve"])
        counts = fewest + expected_f1(probs, calibration["unlisted"])[:, fewest:].argmax(axis=1)
        for ranked, count in zip(columns, counts, strict=True):
            yield cuis_at(scores.concepts, ranked[:count])


def expected_f1(probs: NDArray[np.float64], unlisted: float) -> NDArray[np.float64]:
    """Return each row's expected F1 if its first k concepts are assigned, for k = 0, 1, 2, ...

    Besides the listed concepts, an image has a Poisson number of others with mean `unlisted`.
    With S gold concepts other than i, a correct i adds 2 / (k + 1 + S) to the F1 of k concepts,
    and that is the integral of 2 t^(k + S) from 0 to 1. The mean of t^S is a product over concepts,
    so one Gauss-Legendre sum gives every k, in linear time where the usual recursion is quadratic.
    """
    nodes, weights = np.polynomial.legendre.leggauss(_QUADRATURE_NODES)
    counts = np.arange(1, probs.shape[1] + 1)
    expected = np.zeros_like(probs)
    for t, weight in zip((nodes + 1) / 2, weights, strict=True):
        factors = 1 - probs * (1 - t)
        product = factors.prod(axis=1, keepdims=True) * np.exp(-unlisted * (1 - t))
        expected += (probs / factors).cumsum(axis=1) * product * (weight * t**counts)
    both_empty = (1 - probs).prod(axis=1) * np.exp(-unlisted)
    return np.column_stack([both_empty, expected])
