"""The image cache: each image is decoded and scaled once, for all epochs, members and runs."""

import math
import os
import shutil
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from rich.filesize import decimal
from torch import Tensor

from clefkit.api import Context, ImageFile, UsageError
from clefkit.distributed.group import current_group
from clefkit.nn.images import image_batches, load_pixels
from clefkit.nn.rows import count_missing, image_rows

_LIMIT = "CLEFKIT_IMAGE_CACHE_GB"
_KIND = "pixels"


def pixel_loader(
    images: Sequence[ImageFile], size: int, context: Context
) -> Callable[[Sequence[int]], Tensor]:
    """Return a function from indices into `images` to 8-bit pixels: images x 3 x size x size.

    It reads the image cache. If that would take too much disk, it decodes the files on each call.
    """
    key = {"size": size}
    needed, allowed = current_group().from_main(
        lambda: (count_missing(_KIND, key, images, context) * 3 * size**2, _byte_limit(context))
    )
    if needed > allowed:
        context.note(
            f"The image cache at {size} px would need {decimal(needed)}, and may take "
            f"{decimal(allowed)}, so the files are decoded every epoch. {_LIMIT} sets the limit."
        )
        return lambda positions: load_pixels([images[at] for at in positions], size)
    if needed:
        context.note(f"Caching the images at {size} px, which takes {decimal(needed)} of disk.")

    def decode(block: Sequence[ImageFile]) -> Iterator[NDArray[np.uint8]]:
        return (pixels.permute(0, 2, 3, 1).numpy() for pixels in image_batches(block, size))

    rows = image_rows(_KIND, key, images, decode, context)
    return lambda positions: torch.from_numpy(rows[positions]).permute(0, 3, 1, 2)


def _byte_limit(context: Context) -> int:
    free = shutil.disk_usage(context.scratch).free
    if not (stated := os.environ.get(_LIMIT)):
        return free // 2
    try:
        gigabytes = float(stated)
    except ValueError:
        gigabytes = math.nan
    if not gigabytes >= 0:  # True for NaN too.
        raise UsageError(f"{_LIMIT} must be a number of gigabytes, and not '{stated}'.")
    return int(min(free, gigabytes * 1e9))
