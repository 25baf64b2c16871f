"""Joins the other processes when torchrun has started several."""

import atexit
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache
from importlib import import_module
from typing import Any, TypeVar

from clefkit.api import Reporter
from clefkit.distributed.group import ProcessGroup, collective_call, use_group
from clefkit.errors import UsageError
from clefkit.output import SilentReporter, WarningLog

T = TypeVar("T")

# The others wait while the main process checks images, or waits for another build's step.
_LONG_WAIT = timedelta(days=7)
_STEP_TIMEOUT_VARIABLE, _STEP_TIMEOUT_MINUTES = "CLEFKIT_STEP_TIMEOUT_MINUTES", 10


class _TorchGroup(ProcessGroup):
    def __init__(self) -> None:
        import torch
        from torch import distributed

        on_cuda = torch.cuda.is_available()
        if on_cuda:
            check_devices(int(os.environ.get("LOCAL_WORLD_SIZE", "1")))
            torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")))
        owns_default_group = not distributed.is_initialized()
        if owns_default_group:
            # Imported later, this would keep the default group alive in its default arguments.
            import_module("torch.distributed.nn")
            distributed.init_process_group(_backend(), timeout=_step_timeout())
        self.rank, self.world_size = distributed.get_rank(), distributed.get_world_size()
        # The default group carries tensors on the device, and these two carry Python's values.
        self._group: Any = distributed.new_group(backend="gloo", timeout=_LONG_WAIT)
        self._step_group: Any = distributed.new_group(backend="gloo", timeout=_step_timeout())
        atexit.register(self._destroy, owns_default_group)

    def broadcast(self, value: T) -> T:
        from torch import distributed

        box = [value]
        with collective_call():
            distributed.broadcast_object_list(box, src=0, group=self._group)
        return box[0]

    def all_gather(self, value: T) -> list[T]:
        from torch import distributed

        values = [value] * self.world_size
        with collective_call():
            distributed.all_gather_object(values, value, group=self._group)
        return values

    def all_reduce_sum(self, values: Sequence[float]) -> list[float]:
        import torch

        sums = torch.tensor(values, dtype=torch.float64)
        with collective_call():
            torch.distributed.all_reduce(sums, group=self._step_group)
        return sums.tolist()

    def barrier(self) -> None:
        import torch

        with collective_call():
            torch.distributed.all_reduce(torch.zeros(1), group=self._group)

    def _destroy(self, owns_default_group: bool) -> None:
        """End gloo's threads: one that frees a tensor while Python exits aborts the process."""
        from torch import distributed

        for group in [None] if owns_default_group else [self._group, self._step_group]:
            if distributed.is_initialized():
                with suppress(ValueError):  # The caller's script has already destroyed it.
                    distributed.destroy_process_group(group)
        # The threads end with the last reference, not with the call above.
        del self._group, self._step_group


def _backend() -> str:
    import torch

    # Torch for Windows has no NCCL. gloo also takes CUDA tensors, through the host's memory.
    return "nccl" if torch.cuda.is_available() and torch.distributed.is_nccl_available() else "gloo"


def _step_timeout() -> timedelta:
    """Return how long a training step waits for another process, before that one counts as hung."""
    stated = os.environ.get(_STEP_TIMEOUT_VARIABLE) or _STEP_TIMEOUT_MINUTES
    with suppress(ValueError):
        if (minutes := float(stated)) > 0:
            return timedelta(seconds=min(60 * minutes, _LONG_WAIT.total_seconds()))
    raise UsageError(f"{_STEP_TIMEOUT_VARIABLE} must be a positive number, not '{stated}'.")


def started_by_torchrun() -> bool:
    return int(os.environ.get("WORLD_SIZE", "1")) > 1 and "RANK" in os.environ


def process_count() -> int:
    """Count the command's processes, also inside a `single_process` block."""
    return int(os.environ["WORLD_SIZE"]) if started_by_torchrun() else 1


def is_main_process() -> bool:
    return not started_by_torchrun() or os.environ["RANK"] == "0"


def check_devices(count: int) -> None:
    import torch

    if torch.cuda.is_available() and count > torch.cuda.device_count():
        raise UsageError(f"{count} devices are asked for; CUDA has {torch.cuda.device_count()}.")
    if torch.backends.mps.is_available():
        raise UsageError("Apple's MPS is one device, so use one process.")


@contextmanager
def join_group(reporter: Reporter | None) -> Iterator[tuple[ProcessGroup, WarningLog]]:
    """Join torchrun's processes, if it started this one. Only the main process reports."""
    group = _torch_group() if started_by_torchrun() else ProcessGroup()
    with use_group(group):
        yield group, WarningLog(reporter if group.is_main else SilentReporter())


@cache
def _torch_group() -> ProcessGroup:
    return _TorchGroup()
