"""Batches, and their division among the processes and into micro-batches."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from clefkit.api import ClefkitError, Context, TrainingOptions, UsageError
from clefkit.distributed.group import current_group
from clefkit.nn.device import device_name

Inputs = Mapping[str, Tensor]

_BATCH_NORM_MIN_SIZE = 2  # BatchNorm cannot train on one example.


@dataclass(frozen=True)
class Batches:
    """A split of `size` examples. `load` maps a batch's indices to the model's keyword arguments.

    `load` runs ahead in another thread, so put all randomness in the model's `forward`.
    """

    size: int
    load: Callable[[Sequence[int]], Inputs]
    lengths: Sequence[int] | None = None
    """If given, examples of similar length share a batch, which saves padding."""
    preview: Callable[[], AbstractContextManager[None]] | None = None
    """For a loss that needs statistics of its whole batch. All processes enter this block before
    each step. If the batch is divided, `forward` runs in it on each part, without gradients."""

    def shortest_first(self) -> list[int]:
        """Return the examples' indices, sorted by `lengths` if there are any."""
        indices = list(range(self.size))
        return indices if self.lengths is None else sorted(indices, key=self.lengths.__getitem__)


def batched(indices: list[int], size: int, min_size: int = 2) -> list[list[int]]:
    """Split into batches of `size`. A last batch smaller than `min_size` joins the one before."""
    batches = [indices[at : at + size] for at in range(0, len(indices), size)]
    if len(batches) > 1 and len(batches[-1]) < min(min_size, size):
        return [*batches[:-2], batches[-2] + batches[-1]]
    return batches


def _trains_batch_norm(model: nn.Module) -> bool:
    """Put a model in training mode, and say whether a BatchNorm layer follows it there."""
    model.train()
    return any(isinstance(layer, _BatchNorm) and layer.training for layer in model.modules())


def suits_batch_norm(batch_size: int, processes: int) -> bool:
    return batch_size >= _BATCH_NORM_MIN_SIZE * processes


def check_batch_norm(model: nn.Module, batch_size: int, processes: int) -> None:
    if not suits_batch_norm(batch_size, processes) and _trains_batch_norm(model):
        fewer = ", use fewer processes" if processes > 1 else ""
        raise UsageError(
            f"The model trains BatchNorm layers, which need {_BATCH_NORM_MIN_SIZE} images in each "
            f"process, but batch_size={batch_size}. Raise it to "
            f"{_BATCH_NORM_MIN_SIZE * processes}{fewer}, or freeze the backbone."
        )


class BatchSplitter:
    """Cuts an epoch into batches, and this process's share of a batch into micro-batches."""

    def __init__(self, model: nn.Module, options: TrainingOptions, context: Context) -> None:
        self._group, self._context = current_group(), context
        self._batch_size, processes = options.batch_size, self._group.world_size
        self._batch_norm = _trains_batch_norm(model)
        self._min_size = _BATCH_NORM_MIN_SIZE if self._batch_norm else 1
        check_batch_norm(model, options.batch_size, processes)
        if options.batch_size < processes:
            context.warn(
                f"batch_size={options.batch_size} leaves some of the {processes} processes "
                "without an image to train on. Raise it, or use fewer processes."
            )
        asked = math.ceil(options.batch_size / options.accumulate / processes)
        self._size = self._agreed_size = max(asked, self._min_size)
        self.limit: int | None = None
        """The micro-batch size that all processes took after one ran out of memory."""

    def batches(self, indices: list[int]) -> list[list[int]]:
        least = _BATCH_NORM_MIN_SIZE * self._group.world_size if self._batch_norm else 1
        if len(indices) < least:
            raise ClefkitError(f"Training has {len(indices)} examples, and needs {least} or more.")
        return batched(indices, self._batch_size, max(2, least))

    def micro_batches(self, batch: list[int]) -> list[list[int]]:
        return batched(batch[self._group.rank :: self._group.world_size], self._size)

    def shrink(self, failed: int) -> None:
        """Halve this process's micro-batches, as one of `failed` examples ran out of memory."""
        self._size = min(math.ceil(failed / 2), self._size - 1)
        if failed <= 1 or self._size < self._min_size:
            images = "one image" if failed <= 1 else f"{failed} images"
            raise ClefkitError(
                f"Training runs out of memory on {device_name()}, even with {images} at a time. "
                "Choose a smaller model or image_size, or freeze the backbone."
            )

    @property
    def has_shrunk(self) -> bool:
        return self._size < self._agreed_size

    def agree(self, limit: int | None = None) -> None:
        """Have all processes take the smallest of their micro-batch sizes, and at most `limit`."""
        self._size = min(self._group.all_gather(min(self._size, limit or self._size)))
        if self.has_shrunk:
            but = ", but BatchNorm sees fewer images" if self._batch_norm else ""
            self._context.warn(
                "The micro-batches do not fit in memory, so each batch now runs in parts of "
                f"{self._size}. The steps are the same{but}."
            )
            self.limit = self._agreed_size = self._size
