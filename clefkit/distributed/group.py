"""The processes of one build. All run the same code, and only the main one stores results."""

import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from math import ceil
from typing import TypeVar, cast

from clefkit.errors import ClefkitError, brief_cause

T = TypeVar("T")
R = TypeVar("R")


class ProcessLostError(ClefkitError):
    """A collective call failed, most likely because another process has stopped."""


class ProcessGroup:
    """A single process. In a larger group, all must make the same calls in the same order."""

    rank = 0
    world_size = 1

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def share_of(self, count: int) -> slice:
        """Return this process's consecutive share of `count` items."""
        first, end = (ceil(count * rank / self.world_size) for rank in (self.rank, self.rank + 1))
        return slice(first, end)

    def broadcast(self, value: T) -> T:
        """Return the main process's value."""
        return value

    def from_main(self, compute: Callable[[], T]) -> T:
        """Compute a value in the main process only, and return it in all."""
        return cast(T, self.broadcast(compute() if self.is_main else None))

    def all_gather(self, value: T) -> list[T]:
        """Return every process's value, in order of rank."""
        return [value]

    def all_reduce_sum(self, values: Sequence[float]) -> list[float]:
        """Sum each value over the processes. It is for training steps, so it waits only minutes."""
        return list(values)

    def barrier(self) -> None:
        pass


_groups = [ProcessGroup()]
_finishing = threading.RLock()


def current_group() -> ProcessGroup:
    return _groups[-1]


@contextmanager
def use_group(group: ProcessGroup) -> Iterator[None]:
    _groups.append(group)
    try:
        yield
    finally:
        _groups.pop()


@contextmanager
def single_process() -> Iterator[None]:
    """Run a block without the other processes: no call in it waits for them."""
    with use_group(ProcessGroup()):
        yield


@contextmanager
def finishing_first() -> Iterator[None]:
    """Let a block end before this process does, if another one fails meanwhile."""
    with _finishing:
        yield


@contextmanager
def collective_call() -> Iterator[None]:
    """Turn the failure of a torch.distributed call into a plain error."""
    try:
        yield
    except RuntimeError as error:
        raise _process_lost(error) from error


@contextmanager
def including_collective_calls() -> Iterator[None]:
    """Like `collective_call`, for a block that does other work too, whose errors pass unchanged."""
    try:
        yield
    except RuntimeError as error:
        from torch.distributed import DistError

        # gloo has no class of error. Its messages name its source files, or a pair of processes.
        if isinstance(error, DistError) or re.search("gloo|pair closure", str(error), re.I):
            raise _process_lost(error) from error
        raise


def _process_lost(error: RuntimeError) -> ProcessLostError:
    return ProcessLostError(
        f"The other processes of this command cannot be reached ({brief_cause(error)}). If one "
        "has stopped, its output says why. Finished steps are kept, so repeat the command."
    )


def main_process_first(work: Callable[[], T]) -> T:
    """Run cached work in the main process first, so that the others find it in the cache."""
    group = current_group()
    with single_process():
        if not group.is_main:
            group.barrier()
        result = work()
        if group.is_main:
            group.barrier()
    return result


def distribute(steps: Sequence[Callable[[], T]]) -> list[T]:
    """Share cached steps out among the processes, and return all results in each."""
    group = current_group()
    with single_process():
        # Consecutive steps go to one process, as they tend to need the same shared work.
        own = {at: steps[at]() for at in range(len(steps))[group.share_of(len(steps))]}
        group.barrier()
        return [own[at] if at in own else step() for at, step in enumerate(steps)]


def map_over_processes(work: Callable[[Sequence[T]], Sequence[R]], items: Sequence[T]) -> list[R]:
    """Have each process call `work` on its share of the items, and return all results in each.

    `work` gives one small result for each item. Use it to evaluate on tune during training.
    """
    group = current_group()
    own_items = items[group.share_of(len(items))]
    with single_process():
        own = list(work(own_items)) if len(own_items) else []
    return [result for share in group.all_gather(own) for result in share]
