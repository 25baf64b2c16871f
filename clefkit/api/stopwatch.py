"""What `clefkit.nn` measures while a build is timed in miniature. A plugin has no need of it."""

import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any


class UntimedError(BaseException):
    """Timing some work would send requests to a server. Plugins must not catch it."""


@dataclass(frozen=True, kw_only=True)
class TimedTraining:
    """One call of `clefkit.nn.train`. The seconds are those of one epoch of the miniature."""

    train_seconds: float
    tune_seconds: float
    checkpoint_seconds: float
    checkpoint_bytes: int
    epochs: int
    fewest_epochs: int
    """The epochs before early stopping can end it."""
    judges_start: bool


@dataclass(frozen=True, kw_only=True)
class TimedRows:
    """The first rows of a per-image cache, such as a backbone's features."""

    rows: Any
    setup_seconds: float
    seconds_per_image: float


@dataclass(kw_only=True)
class Stopwatch:
    """A clock that stands still during the work whose cost at full size is noted here."""

    digests: Collection[str] = ()
    """Those of the build's images."""
    trainings: list[TimedTraining] | None = None
    """None while training is not timed."""
    rows: dict[str, TimedRows] = field(default_factory=dict)
    """By the digest of the cache's kind and key."""
    blocks: dict[str, tuple[str, float, int]] = field(default_factory=dict)
    """The kind, seconds and bytes of each block of rows that the build has yet to compute."""
    set_aside: float = 0
    """The seconds that the clock has left out."""

    def now(self) -> float:
        return time.perf_counter() - self.set_aside

    @contextmanager
    def stopped(self) -> Iterator[None]:
        """Leave a block out of the times around it. The clock still runs inside."""
        start = self.now()
        try:
            yield
        finally:
            self.set_aside += self.now() - start
