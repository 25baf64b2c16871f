"""Scores whose truth is known, for tests of decision rules and ensemblers."""

import numpy as np

from clefkit.api import ConceptScores


def cuis(count):
    return tuple(f"C{number:07}" for number in range(count))


def draw_scores(seed, images, concepts):
    """Return true probabilities, and gold labels drawn from them."""
    rng = np.random.default_rng(seed)
    odds = 0.5 / np.arange(1, concepts + 1) * np.exp(1.5 * rng.normal(size=(images, concepts)))
    values = np.float32(odds / (1 + odds))
    names = cuis(concepts)
    present = rng.random(values.shape) < values
    gold = [tuple(names[column] for column in np.flatnonzero(row)) for row in present]
    return ConceptScores(concepts=names, values=values), gold


def mean_f1(labels, gold):
    pairs = zip(map(set, labels), map(set, gold), strict=True)
    return np.mean([2 * len(a & b) / (len(a) + len(b)) if a | b else 1 for a, b in pairs])
