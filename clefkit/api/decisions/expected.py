"""For each image, the concept set with the highest expected F1.

If concepts are independent, that set is the k likeliest for some k: Ye et al., Optimizing
F-measures: a tale of two approaches, 2012.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from clefkit.api.decisions.calibration import calibrated, fit_curve
from clefkit.api.decisions.ranking import (
    are_correct,
    cuis_at,
    gold_sizes,
    row_blocks,
    top_columns,
)
from clefkit.api.records import MOST_CONCEPTS, Concepts, ConceptScores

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
