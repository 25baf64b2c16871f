"""Joins the other processes when torchrun has started several."""

import atexit
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache
from importlib import import_module
from typing import Any, TypeVar

from clefkit.api import Reporter
from clefkit.errors import UsageError
from clefkit.store.team import Team, together, working_as

T = TypeVar("T")

# The others wait while the leader checks images, or waits for another build's step.
_PATIENCE = timedelta(days=7)


class Silence(Reporter):
    def note(self, message: str) -> None:
        pass

    def warn(self, message: str) -> None:
        pass


class _TorchTeam(Team):
    def __init__(self) -> None:
        import torch
        from torch import distributed

        on_cuda = torch.cuda.is_available()
        if on_cuda:
            check_devices(int(os.environ.get("LOCAL_WORLD_SIZE", "1")))
            torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")))
        own_world = not distributed.is_initialized()
        if own_world:
            # Imported later, this would keep the default group alive in its default arguments.
            import_module("torch.distributed.nn")
            distributed.init_process_group("nccl" if on_cuda else "gloo", timeout=_PATIENCE)
        self.rank, self.size = distributed.get_rank(), distributed.get_world_size()
        self._group: Any = distributed.new_group(backend="gloo", timeout=_PATIENCE)
        atexit.register(self._leave, own_world)

    def share(self, value: T) -> T:
        from torch import distributed

        box = [value]
        with together():
            distributed.broadcast_object_list(box, src=0, group=self._group)
        return box[0]

    def add_up(self, values: Sequence[float]) -> list[float]:
        import torch

        sums = torch.tensor(values, dtype=torch.float64)
        with together():
            torch.distributed.all_reduce(sums, group=self._group)
        return sums.tolist()

    def _leave(self, own_world: bool) -> None:
        """End gloo's threads: one that frees a tensor while Python exits aborts the process."""
        from torch import distributed

        if distributed.is_initialized():
            with suppress(ValueError):  # The caller's script has ended it, and made a new world.
                distributed.destroy_process_group(None if own_world else self._group)
        del self._group  # The threads end with the last reference, not with the call above.


def started_by_torchrun() -> bool:
    return int(os.environ.get("WORLD_SIZE", "1")) > 1 and "RANK" in os.environ


def is_leader() -> bool:
    return not started_by_torchrun() or os.environ["RANK"] == "0"


def check_devices(count: int) -> None:
    import torch

    if torch.cuda.is_available() and count > torch.cuda.device_count():
        raise UsageError(f"{count} devices are asked for; CUDA has {torch.cuda.device_count()}.")
    if torch.backends.mps.is_available():
        raise UsageError("Apple's MPS is one device, so use one process.")


@contextmanager
def joining(reporter: Reporter | None) -> Iterator[tuple[Team, Reporter]]:
    """Work as one of torchrun's processes, or else alone. Only the leader reports."""
    team = _torch_team() if started_by_torchrun() else Team()
    with working_as(team):
        yield team, (reporter or Reporter()) if team.leads else Silence()


def leader_first(team: Team, work: Callable[[], T]) -> T:
    """Have the leader do the work alone, so that the others find it cached."""
    with working_as(Team()):
        if not team.leads:
            team.meet()
        result = work()
        if team.leads:
            team.meet()
    return result


@cache
def _torch_team() -> Team:
    return _TorchTeam()
