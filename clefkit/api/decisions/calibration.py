"""Calibration: isotonic regression from scores to probabilities, fitted on the tune split."""

import numpy as np
from numpy.typing import NDArray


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
