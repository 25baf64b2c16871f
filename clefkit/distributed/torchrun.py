"""Joins the other processes when torchrun has started several."""

import atexit
import itertools
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from datetime import timedelta
from functools import cache
from importlib import import_module
from typing import Any, TypeVar

from clefkit.api import Reporter
from clefkit.distributed.failures import Watch, exit_now
from clefkit.distributed.group import ProcessGroup, collective_call, use_group
from clefkit.errors import UsageError
from clefkit.output import SilentReporter, WarningLog

T = TypeVar("T")

# The others wait while the main process checks images, or waits for another build's step.
_LONG_WAIT = timedelta(days=7)
_WHOLE_JOB = timedelta(days=3650)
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
        self._watch_group: Any = distributed.new_group(backend="gloo", timeout=_WHOLE_JOB)
        self._commands = itertools.count()
        self._watch: Watch | None = None
        atexit.register(self._destroy, owns_default_group)

    def watching(self) -> AbstractContextManager[None]:
        """Run a command in a block that ends in all processes if it fails in one."""
        self._watch = Watch(self._watch_group, next(self._commands))
        return self._watch.command()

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

        if (self._watch and self._watch.failure) or _has_uncaught_error():
            exit_now()  # Python has shown the error by now.
        self._watch = None
        for name in ("_group", "_step_group", "_watch_group"):
            with suppress(ValueError):  # The caller's script has already destroyed it.
                distributed.destroy_process_group(getattr(self, name))
            delattr(self, name)  # Its threads and connections end with the last reference.
        # Last, as NCCL waits for the others. One that needs this process now learns that it left.
        if owns_default_group and distributed.is_initialized():
            distributed.destroy_process_group()


def _has_uncaught_error() -> bool:
    # Python also keeps an error that a C library only printed, but that one has a caller.
    traceback = getattr(sys, "last_traceback", None)
    return traceback is not None and traceback.tb_frame.f_back is None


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
    with use_group(group), group.watching() if isinstance(group, _TorchGroup) else nullcontext():
        yield group, WarningLog(reporter if group.is_main else SilentReporter())


@cache
def _torch_group() -> ProcessGroup:
    return _TorchGroup()
