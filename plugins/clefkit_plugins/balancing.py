"""Gives each backbone of `A+B` the same weight in their concatenated features."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

_LEAST_SHARE = 1e-6


def balancing_scale(spread: NDArray[np.float32], widths: Sequence[int]) -> NDArray[np.float32]:
    """Return a factor for each column, after which all backbones have the same total variance.

    `spread` is each column's standard deviation over the training images. Equal norms are not
    enough: a backbone that gives all medical images similar vectors would barely move a cosine.
    """
    blocks = np.split(spread.astype(np.float64), np.cumsum(widths)[:-1])
    variances = np.array([np.square(block).sum() for block in blocks])
    # The floor keeps the rounding errors of a constant backbone from being amplified.
    variances = variances.clip(min=max(_LEAST_SHARE * variances.mean(), 1e-24))
    factors: NDArray[np.float32] = np.sqrt(variances.mean() / variances).astype(np.float32)
    return factors.repeat(widths)
