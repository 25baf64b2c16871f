"""Tests a heat map: does hiding its box lower the score more than hiding a random box does?"""

import random
from collections.abc import Sequence

from clefkit.analysis.explaining.occlusion import ROUNDING, Floats, Scorer, score_hidden
from clefkit.analysis.explaining.results import Box, Faithfulness
from clefkit.api import ImageFile

RANDOM_BOXES = 9
# A box at a random place ranks first or second of ten in one case out of five.
BOXES_TO_BEAT = 8
_SMALLEST_DROP = 0.01  # As a fraction of the score.


def measure_faithfulness(
    image: ImageFile, boxes: Sequence[Box | None], score: Scorer
) -> list[Faithfulness | None]:
    """`boxes` has a box, or None, for each column that `score` returns."""
    size = image.open().size
    tried = {at: [box, *_random_boxes(image, box, size)] for at, box in enumerate(boxes) if box}
    if not tried:
        return [None] * len(boxes)
    scores, drops = score_hidden(image, [box for some in tried.values() for box in some], score)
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
