"""Caches an array for each image, such as its pixels or features, for all members and runs."""

import math
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from rich.filesize import decimal
from torch import Tensor

from clefkit.api import Context, ImageFile, UsageError
from clefkit.api.records import require_unchanged
from clefkit.api.stopwatch import Stopwatch, TimedRows
from clefkit.distributed.group import current_group, distribute
from clefkit.nn.images import Resizing, image_batches, load_pixels
from clefkit.store.keys import digest

_LIMIT = "CLEFKIT_IMAGE_CACHE_GB"
_BLOCK = 4096  # Images in each cached step. An interruption loses at most one block.
_SECONDS_TO_TIME, _MOST_TIMED = 1.0, 512

Compute = Callable[[Sequence[ImageFile]], Iterable[NDArray[Any]]]


class ImageRows:
    """A row for each image, on disk. Indexing by a slice or a list reads only those rows."""

    def __init__(self, blocks: Sequence[NDArray[Any]], places: Sequence[tuple[int, int]]) -> None:
        self._blocks = blocks
        self._places = np.array(places)
        self.shape: tuple[int, ...] = (len(places), *blocks[0].shape[1:])

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, positions: Sequence[int] | slice) -> NDArray[Any]:
        chosen = positions if isinstance(positions, slice) else list(positions)
        places = self._places[chosen].tolist()
        rows = np.empty((len(places), *self.shape[1:]), dtype=self._blocks[0].dtype)
        for index, (block, row) in enumerate(places):
            rows[index] = self._blocks[block][row]
        return rows


def image_rows(
    kind: str,
    key: Mapping[str, Any],
    images: Sequence[ImageFile],
    compute: Compute,
    context: Context,
) -> ImageRows:
    """Return a row for each image, cached under `kind` and `key` for all members, folds and runs.

    `compute(images)` must yield the images' rows in order, in batches.
    """
    if (sampled := _sampled_rows(kind, key, images, compute, context)) is not None:
        return sampled
    steps: list[Callable[[], Path]] = []
    places: dict[str, tuple[int, int]] = {}
    blocks = _blocks(kind, key, images, context)
    for number, block in enumerate(blocks):
        title = f"Computing {kind}, part {number + 1} of {len(blocks)}"
        work = partial(_write, block, compute, title)
        steps.append(partial(context.shared, kind, _key(key, block), work))
        places |= {image.digest: (number, row) for row, image in enumerate(block)}
    folders = distribute(steps)
    arrays = [np.asarray(np.load(folder / "rows.npy", mmap_mode="r")) for folder in folders]
    return ImageRows(arrays, [places[image.digest] for image in images])


def pixel_loader(
    images: Sequence[ImageFile], size: int | Resizing, context: Context
) -> Callable[[Sequence[int]], Tensor]:
    """Return a function from indices into `images` to 8-bit pixels: images x 3 x size x size.

    It reads the image cache. If that would take too much disk, it decodes the files on each call.
    """
    resizing = Resizing.of(size)
    key, side = asdict(resizing), resizing.size
    needed, allowed = current_group().from_main(
        lambda: (_count_missing("pixels", key, images, context) * 3 * side**2, _byte_limit(context))
    )
    if needed > allowed:
        context.note(
            f"The image cache at {side} px would need {decimal(needed)}, and may take "
            f"{decimal(allowed)}, so the files are decoded every epoch. {_LIMIT} sets the limit."
        )
        return lambda positions: load_pixels([images[at] for at in positions], size)
    if needed:
        context.note(f"Caching the images at {side} px, which takes {decimal(needed)} of disk.")

    def decode(block: Sequence[ImageFile]) -> Iterator[NDArray[np.uint8]]:
        return (pixels.permute(0, 2, 3, 1).numpy() for pixels in image_batches(block, size))

    rows = image_rows("pixels", key, images, decode, context)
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


def _count_missing(
    kind: str, key: Mapping[str, Any], images: Sequence[ImageFile], context: Context
) -> int:
    """Return how many rows `image_rows` would have to compute."""
    blocks = _blocks(kind, key, images, context)
    if context.networks.stopwatch and (splits_of_build := context.networks.splits_of_build):
        blocks = _cut(splits_of_build(images))  # An estimate must choose as the build will.
    return sum(len(block) for block in blocks if not context.has_shared(kind, _key(key, block)))


def _blocks(
    kind: str, key: Mapping[str, Any], images: Sequence[ImageFile], context: Context
) -> list[Sequence[ImageFile]]:
    """Return the blocks that hold these images. The trial takes the build's, if they are cached."""
    wanted = {image.digest for image in images}

    def of(splits: Sequence[Sequence[ImageFile]]) -> list[Sequence[ImageFile]]:
        return [block for block in _cut(splits) if any(image.digest in wanted for image in block)]

    if splits_of_build := context.networks.splits_of_build:
        whole = of(splits_of_build(images))
        if all(context.has_shared(kind, _key(key, block)) for block in whole):
            return whole
    return of(context.whole_splits(images))


def _cut(splits: Sequence[Sequence[ImageFile]]) -> list[Sequence[ImageFile]]:
    return [split[at : at + _BLOCK] for split in splits for at in range(0, len(split), _BLOCK)]


def _sampled_rows(
    kind: str,
    key: Mapping[str, Any],
    images: Sequence[ImageFile],
    compute: Compute,
    context: Context,
) -> ImageRows | None:
    """In a timed trial, note what the build's missing rows will cost, and return stand-ins.

    A few real rows then serve for any number of images, so a fit can be timed at its real size.
    """
    stopwatch, splits_of_build = context.networks.stopwatch, context.networks.splits_of_build
    if not (stopwatch and splits_of_build and all(i.digest in stopwatch.digests for i in images)):
        return None
    with stopwatch.stopped():
        blocks = _cut(splits_of_build(images))
        missing = [block for block in blocks if not context.has_shared(kind, _key(key, block))]
        if not missing:
            return None
        if (name := digest([kind, key])) not in stopwatch.rows:
            stopwatch.rows[name] = _time_rows(compute, missing[0], stopwatch)
        timed = stopwatch.rows[name]
        for block in missing:
            seconds = timed.setup_seconds + timed.seconds_per_image * len(block)
            size = timed.rows[:1].nbytes * len(block)
            stopwatch.blocks[f"{name} {block[0].digest}"] = kind, seconds, size
    return ImageRows([timed.rows], [(0, at % len(timed.rows)) for at in range(len(images))])


def _time_rows(compute: Compute, images: Sequence[ImageFile], stopwatch: Stopwatch) -> TimedRows:
    batches, times = [], [stopwatch.now()]
    for batch in compute(images[:_MOST_TIMED]):
        batches.append(batch)
        times.append(stopwatch.now())
        if times[-1] - times[1] >= _SECONDS_TO_TIME:
            break
    first = 1 if batches[1:] else 0  # The first batch also loads the model.
    each = (times[-1] - times[first]) / sum(map(len, batches[first:]))
    setup = max(0, times[1] - times[0] - each * len(batches[0]))
    return TimedRows(rows=np.concatenate(batches), setup_seconds=setup, seconds_per_image=each)


def _key(key: Mapping[str, Any], block: Sequence[ImageFile]) -> dict[str, Any]:
    return {"key": key, "images": [image.digest for image in block]}


def _write(
    images: Sequence[ImageFile], compute: Compute, title: str, folder: Path, step: Context
) -> None:
    # Writing through a memory map would turn a full disk into a bus error.
    written = 0
    with (folder / "rows.npy").open("wb") as file, step.progress(title, len(images)) as advance:
        for batch in compute(images):
            if not written:
                shape = (len(images), *batch.shape[1:])
                descr = np.lib.format.dtype_to_descr(batch.dtype)
                header = {"descr": descr, "fortran_order": False, "shape": shape}
                np.lib.format.write_array_header_1_0(file, header)
            file.write(batch.tobytes())
            written += len(batch)
            advance(len(batch))
    for image in images:  # `compute` may have read the files by their paths.
        require_unchanged(image.path, image.digest)
    if written != len(images):
        raise ValueError(f"`compute` gave {written:,} rows for {len(images):,} images.")
