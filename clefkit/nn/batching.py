"""Batches for prediction that grow to fill a GPU, and shrink when its memory runs out."""

import gc
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import torch

from clefkit.api import ClefkitError
from clefkit.distributed.group import map_over_processes as map_over_processes
from clefkit.nn.device import best_device, device_name, is_out_of_memory

T = TypeVar("T")
R = TypeVar("R")

# The rest is for fragmentation, and for a batch with longer captions than the last.
_SHARE_OF_FREE_MEMORY = 0.7
_FASTEST_GROWTH = 4


def map_in_batches(
    work: Callable[[Sequence[T]], Sequence[R]],
    items: Sequence[T],
    size: int,
    *,
    grow: bool = True,
    limit: int = 1024,
) -> Iterator[R]:
    """Yield `work(batch)`'s results, one for each item, in order.

    The first batch has `size` items. With `grow`, on CUDA, each batch's peak memory sizes the next,
    up to `limit`. Lower that where preparing a batch takes much of the host's memory.
    A batch that runs out of memory is tried again in halves, so `work` must be safe to repeat.
    """
    if size < 1:
        raise ValueError(f"A batch needs one item or more, and size is {size}.")
    grow = grow and best_device().type == "cuda"
    start = 0
    while start < len(items):
        batch = items[start : start + size]
        if grow:
            torch.cuda.reset_peak_memory_stats()
        results = _try(work, batch)
        if results is None:
            gc.collect()  # Reference cycles may still hold the failed batch's tensors.
            size, grow = len(batch) // 2, False
            continue
        if len(results) != len(batch):
            raise ValueError(f"`work` gave {len(results):,} results for {len(batch):,} items.")
        if grow:
            size = max(size, min(_items_that_fit(len(batch)), _FASTEST_GROWTH * size, limit))
        start += len(batch)
        yield from results


def _try(work: Callable[[Sequence[T]], Sequence[R]], batch: Sequence[T]) -> Sequence[R] | None:
    """Return None if memory ran out. Leaving this function frees the failed batch's tensors."""
    try:
        return work(batch)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        if len(batch) == 1:
            raise ClefkitError(
                f"Predicting runs out of memory on {device_name()}, even for one image at a time. "
                "Lower beams, candidates or max_tokens; the model will not be trained again."
            ) from error
        return None


def _items_that_fit(last_size: int) -> int:
    held = torch.cuda.memory_allocated()
    per_item = max(1, torch.cuda.max_memory_allocated() - held) / last_size
    # torch can also reuse the memory that it has reserved and that no tensor holds.
    free = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - held
    return int(_SHARE_OF_FREE_MEMORY * free / per_item)
