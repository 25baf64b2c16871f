"""Scores copies of an image with a part hidden, and makes heat maps from the falls in score.

Zeiler and Fergus, 2014. The copies are files, so they suit a plugin that reads images by path.
"""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageStat

from clefkit.analysis.explaining.results import Box
from clefkit.api import ImageFile, TemporaryFolder
from clefkit.api.records import COPY_MARK
from clefkit.errors import MissingRowsError

Floats = NDArray[np.float32]
Scorer = Callable[[Sequence[ImageFile]], Floats]
"""Returns images x scores."""

_CELLS = 8
_WINDOW_CELLS = 2
WINDOWS = (_CELLS - _WINDOW_CELLS + 1) ** 2
ROUNDING = 1e-6
"""A smaller change in a score may come from the order of a sum."""
_MOST_COPIES, _MOST_PIXELS = 100, 200_000_000  # On the disk at a time.


def score_hidden(
    image: ImageFile, picture: Image.Image, boxes: Sequence[Box], score: Scorer
) -> tuple[Floats, Floats]:
    """Return the scores with nothing hidden, and how far they fall with each box hidden.

    `picture` is the decoded `image`.
    """
    # The whole image is copied too, so that nothing but the box differs.
    whole = Box(0, 0, 0, 0)
    distinct, rows = list(dict.fromkeys([whole, *boxes])), []
    at_once = max(1, min(_MOST_COPIES, _MOST_PIXELS // (picture.width * picture.height)))
    for start in range(0, len(distinct), at_once):
        makers = {
            "hidden-" + "-".join(map(str, box)): partial(_hide, picture, box)
            for box in distinct[start : start + at_once]
        }
        with _copies(image, makers) as copies:
            try:
                rows += list(score(copies))
            except MissingRowsError:  # A model takes a hint from a file of rows, by the image's ID.
                rows += list(score([replace(copy, id=image.id) for copy in copies]))
    by_box = dict(zip(distinct, rows, strict=True))
    return by_box[whole], np.stack([by_box[whole] - by_box[box] for box in boxes])


def occlusion_maps(image: ImageFile, score: Scorer) -> Floats:
    """Return a map for each score: in each cell, the sum of the falls of the windows over it.

    A mean would favour the edge, where a cell has only the windows that hid a finding beside it.
    """
    picture = image.open()
    x, y = (np.linspace(0, side, _CELLS + 1).round().astype(int) for side in picture.size)
    covered, boxes = np.zeros((WINDOWS, _CELLS, _CELLS), dtype=np.float32), []
    starts = product(range(_CELLS - _WINDOW_CELLS + 1), repeat=2)
    for window, (row, column) in zip(covered, starts, strict=True):
        end_row, end_column = row + _WINDOW_CELLS, column + _WINDOW_CELLS
        window[row:end_row, column:end_column] = 1
        boxes.append(Box(*map(int, (x[column], y[row], x[end_column], y[end_row]))))
    drops = score_hidden(image, picture, boxes, score)[1]
    drops[abs(drops) < ROUNDING] = 0
    return np.asarray(np.tensordot(drops.T, covered, 1))


def stand_ins(image: ImageFile) -> Generator[ImageFile]:
    """Yield noise, a black image and a white one, each with this image's ID and size."""
    size = image.open().size
    noise = np.random.default_rng(0).bytes(3 * size[0] * size[1])
    makers = {
        "noise": partial(Image.frombytes, "RGB", size, noise),
        **{colour: partial(Image.new, "RGB", size, colour) for colour in ("black", "white")},
    }
    for name, make in makers.items():
        with _copies(image, {name: make}) as [copy]:
            yield replace(copy, id=image.id)


def _hide(picture: Image.Image, box: Box) -> Image.Image:
    """Fill the box with the image's mean colour. Black or white would look like air or bone."""
    hidden = picture.copy()
    hidden.paste(tuple(map(round, ImageStat.Stat(picture).mean)), box)
    return hidden


@contextmanager
def _copies(
    image: ImageFile, makers: Mapping[str, Callable[[], Image.Image]]
) -> Iterator[list[ImageFile]]:
    """Yield a temporary image file from each maker, whose name stands for it in cache keys."""
    with TemporaryFolder() as folder, ThreadPoolExecutor() as pool:

        def write(name: str) -> ImageFile:
            makers[name]().save(path := Path(folder, f"{name}.png"), compress_level=1)
            return ImageFile(
                id=f"{image.id}-{name}", path=path, digest=image.digest + COPY_MARK + name
            )

        yield list(pool.map(write, makers))
