"""Puts heat maps on one grid and scale, and finds the box around a map's peak."""

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image
from scipy import ndimage

from clefkit.analysis.explaining.results import Box

GRID = 64
# A region has the cells at half the peak or more, but at most the hottest quarter of the map.
_OF_PEAK, _LARGEST_SHARE = 0.5, 0.25


def resized(values: ArrayLike, size: tuple[int, int]) -> NDArray[np.float32]:
    """`size` is the width and the height."""
    picture = Image.fromarray(np.asarray(values, dtype=np.float32))
    return np.array(picture.resize(size, Image.Resampling.BILINEAR))


def normalised(values: ArrayLike) -> NDArray[np.float32]:
    """Return a map on the grid, from 0 to 1. One that is the same everywhere marks nothing."""
    heat = resized(values, (GRID, GRID)).clip(min=0)
    heat -= heat.min()
    return heat / heat.max() if np.ptp(np.asarray(values)) and heat.any() else np.zeros_like(heat)


def box_of(heat: NDArray[np.float32], size: tuple[int, int]) -> Box | None:
    """Return the box of the region around the peak, in an image of this width and height."""
    if not heat.any():
        return None
    lowest = max(_OF_PEAK, float(np.quantile(heat, 1 - _LARGEST_SHARE)))
    regions, _ = ndimage.label(heat >= lowest)
    rows, columns = ndimage.find_objects(regions)[regions.flat[heat.argmax()] - 1]
    x, y = (side / GRID for side in size)
    return Box(
        math.floor(columns.start * x),
        math.floor(rows.start * y),
        math.ceil(columns.stop * x),
        math.ceil(rows.stop * y),
    )
