"""Finds the box around a heat map's peak, and tests it.

The test of faithfulness: does hiding the box lower the score more than hiding a random box does?
"""

import math
import random
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image
from scipy import ndimage

from clefkit.analysis.explaining.occlusion import ROUNDING, Floats, Scorer, score_hidden
from clefkit.analysis.explaining.results import Box, Faithfulness
from clefkit.api import ImageFile

GRID = 64
# A region has the cells at half the peak or more, but at most the hottest quarter of the map.
_OF_PEAK, _LARGEST_SHARE = 0.5, 0.25

RANDOM_BOXES = 9
# A box at a random place ranks first or second of ten in one case out of five.
BOXES_TO_BEAT = 8
_SMALLEST_DROP = 0.01  # As a fraction of the score.


def resized(values: ArrayLike, size: tuple[int, int]) -> NDArray[np.float32]:
    """Return the map scaled to `size`, which is a width and a height."""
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


def measure_faithfulness(
    image: ImageFile, boxes: Sequence[Box | None], score: Scorer
) -> list[Faithfulness | None]:
    """Test each box against random ones. There is a box, or None, for each column of `score`."""
    picture = image.open()
    tried = {
        at: [box, *_random_boxes(image, box, picture.size)] for at, box in enumerate(boxes) if box
    }
    if not tried:
        return [None] * len(boxes)
    hidden = [box for group in tried.values() for box in group]
    scores, drops = score_hidden(image, picture, hidden, score)
    by_column = dict(zip(tried, drops.reshape(len(tried), 1 + RANDOM_BOXES, -1), strict=True))
    return [
        _compare(float(scores[at]), by_column[at][:, at]) if at in tried else None
        for at in range(len(boxes))
    ]


def _random_boxes(image: ImageFile, box: Box, size: tuple[int, int]) -> list[Box]:
    rng = random.Random(f"{image.digest}{tuple(box)}")
    width, height = box.right - box.left, box.bottom - box.top
    corners = [
        (rng.randint(0, size[0] - width), rng.randint(0, size[1] - height))
        for _ in range(RANDOM_BOXES)
    ]
    return [Box(left, top, left + width, top + height) for left, top in corners]


def _compare(score: float, drops: Floats) -> Faithfulness:
    drop, by_chance = float(drops[0]), drops[1:]
    beaten = int((by_chance < drop - ROUNDING).sum())
    is_clear = drop > max(_SMALLEST_DROP * score, by_chance.mean())
    return Faithfulness(
        score=score,
        drop=drop,
        random_drop=float(by_chance.mean()),
        random_boxes_beaten=beaten,
        better_than_chance=bool(is_clear and beaten >= BOXES_TO_BEAT),
    )
