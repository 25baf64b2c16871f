"""Measures how far each training label is from what similar images are labelled with.

A linear model on image features predicts each fold from the others. A label's doubt is the log of
how much less likely that prediction makes it than its frequency does. So a label that images do
not show, such as most rare concepts, gets no doubt for being hard to predict.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

_RIDGES = (0.1, 0.3, 1, 3, 10, 30)
_NEWTON_STEPS, _SETTLED = 12, 0.01
_ROWS_AT_ONCE, _COLUMNS_AT_ONCE = 2048, 16
_CAUTION = 1.0
"""The weight of a prior that the model's score says nothing of a label."""


def doubts(features: Floats, labels: NDArray[np.bool_], folds: Sequence[Sequence[int]]) -> Floats:
    """Return images x labels: the doubt of each label's presence or absence, at least 0.

    `folds` has the rows of each fold. `features` is changed in place.
    """
    scores = _out_of_fold_scores(features, labels, folds)
    for start in range(0, labels.shape[1], _COLUMNS_AT_ONCE):
        columns = slice(start, start + _COLUMNS_AT_ONCE)
        given = labels[:, columns]
        share = given.mean(axis=0, dtype=np.float32)
        logits = _calibrated_logits(scores[:, columns], given, share)
        by_frequency = np.log(np.where(given, share, 1 - share))
        scores[:, columns] = by_frequency - np.log(_sigmoid(np.where(given, logits, -logits)))
    return scores.clip(min=0, out=scores)


def _out_of_fold_scores(
    features: Floats, labels: NDArray[np.bool_], folds: Sequence[Sequence[int]]
) -> Floats:
    """Fit a ridge regression without each fold, with the penalty of the least error overall."""
    features -= features.mean(axis=0)
    features /= np.sqrt(np.einsum("ij,ij->i", features, features)).clip(min=1e-12)[:, None]

    def blocks(fold: Sequence[int]) -> Iterator[tuple[Sequence[int], Floats]]:
        for start in range(0, len(fold), _ROWS_AT_ONCE):
            rows = fold[start : start + _ROWS_AT_ONCE]
            yield rows, np.column_stack([features[rows], np.ones(len(rows), np.float32)])

    # Least squares needs only these sums, so the features are read once for all penalties.
    width = features.shape[1] + 1
    grams = np.zeros((len(folds), width, width), np.float32)
    crosses = np.zeros((len(folds), width, labels.shape[1]), np.float32)
    for number, fold in enumerate(folds):
        for rows, block in blocks(fold):
            grams[number] += block.T @ block
            crosses[number] += block.T @ labels[rows].astype(np.float32)
    gram, cross = (sums.sum(axis=0, dtype=np.float64) for sums in (grams, crosses))
    weights, errors = [], np.zeros(len(_RIDGES))
    for own_gram, own_cross in zip(grams, crosses, strict=True):
        variances, axes = np.linalg.eigh(gram - own_gram)
        rotated = axes.T @ (cross - own_cross)
        fits = [axes @ (rotated / (variances[:, None] + ridge)) for ridge in _RIDGES]
        errors += [np.sum(fit * (own_gram @ fit - 2 * own_cross)) for fit in fits]
        weights.append([fit.astype(np.float32) for fit in fits])
    scores = np.empty(labels.shape, np.float32)
    for fold, fits in zip(folds, weights, strict=True):
        for rows, block in blocks(fold):
            scores[rows] = block @ fits[errors.argmin()]
    return scores


def _calibrated_logits(scores: Floats, given: NDArray[np.bool_], share: Floats) -> Floats:
    """Fit a logistic curve to each column by Newton's method, which is Platt's scaling."""
    x = (scores - scores.mean(axis=0)) / scores.std(axis=0).clip(min=1e-12)
    slope, bias = np.zeros_like(share), np.log(share / (1 - share))
    for _ in range(_NEWTON_STEPS):
        chance = _sigmoid(slope * x + bias)
        error, spread = chance - given, chance * (1 - chance)
        by_slope, by_bias = (error * x).sum(axis=0) + _CAUTION * slope, error.sum(axis=0)
        a, b, c = (
            (spread * x * x).sum(axis=0) + _CAUTION,
            (spread * x).sum(axis=0),
            spread.sum(axis=0),
        )
        determinant = (a * c - b * b).clip(min=1e-12)
        steps = np.stack([c * by_slope - b * by_bias, a * by_bias - b * by_slope]) / determinant
        # A whole step overshoots where a rare label is easy to predict.
        slope, bias = (slope, bias) - steps / np.abs(steps).max(axis=0).clip(min=1)
        if np.abs(steps).max() < _SETTLED:
            break
    logits: Floats = slope * x + bias
    return logits


def _sigmoid(logits: Floats) -> Floats:
    """SciPy's `expit` takes several times as long."""
    chances: Floats = 1 / (1 + np.exp(-logits.clip(-30, 30)))
    return chances
