"""The challenge's F1, from the sizes of sets. Scoring a file uses it, and loads no NumPy."""

from __future__ import annotations

from collections.abc import Set
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import ArrayLike, NDArray


def f1_from_sets(predicted: Set[str], gold: Set[str]) -> float:
    """Return one image's F1. Two empty sets score 1."""
    return float(_f1(len(predicted & gold), len(predicted) + len(gold)))


def f1_from_counts(hits: ArrayLike, predicted: ArrayLike, gold: ArrayLike) -> NDArray[np.float64]:
    """Return each image's F1 from its counts of concepts. Two empty sets score 1."""
    import numpy as np

    return np.asarray(_f1(np.asarray(hits), np.add(predicted, gold)))


def _f1(hits: Any, total: Any) -> Any:
    both_empty = total == 0
    return (2 * hits + both_empty) / (total + both_empty)
