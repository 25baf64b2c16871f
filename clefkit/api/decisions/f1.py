"""The challenge's F1, from the sizes of sets."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from clefkit.api.records import Concepts


def f1_from_counts(hits: ArrayLike, predicted: ArrayLike, gold: ArrayLike) -> NDArray[np.float64]:
    """Return each image's F1 from its counts of concepts. Two empty sets score 1."""
    total = np.add(predicted, gold)
    return np.where(total > 0, np.multiply(hits, 2) / np.maximum(total, 1), 1.0)


def gold_sizes(gold: Sequence[Concepts]) -> NDArray[np.int64]:
    """Count each image's gold concepts, including those with no score column: they cost recall."""
    return np.array([len(concepts) for concepts in gold], dtype=np.int64)
