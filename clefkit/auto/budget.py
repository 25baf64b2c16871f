"""The time that a command has left."""

import math
import re
import time
from collections.abc import Callable
from datetime import timedelta

from clefkit.errors import ClefkitError, UsageError

_UNITS = {"h": 3600, "m": 60, "s": 1}
_PART = re.compile(r"(\d+(?:\.\d+)?)\s*([hms])\s*")
_SECONDS_TO_EXIT = 1.0
_MARGIN = 1.1
_SHARE_TO_SAVE, _MOST_SECONDS_TO_SAVE = 0.01, 120.0


class OverrunError(ClefkitError):
    """Some work was stopped, as its time was up."""


def seconds_of(stated: str | float | timedelta) -> float:
    """Read a time such as 90s, 45m, 11h or 1h30m. A Python number counts seconds."""
    if isinstance(stated, str):
        text = stated.strip().lower()
        parts = [] if _PART.sub("", text) else _PART.findall(text)
        seconds = sum(float(number) * _UNITS[unit] for number, unit in parts)
    else:
        seconds = stated.total_seconds() if isinstance(stated, timedelta) else stated
    if not 0 < seconds < math.inf:
        raise UsageError(f"--time {stated} is not a length of time, such as 90s, 45m or 11h.")
    return seconds


class Budget:
    """Counts down from `seconds`, less what stopping takes."""

    def __init__(self, seconds: float, clock: Callable[[], float] = time.monotonic) -> None:
        self.seconds, self.clock, self._start = seconds, clock, clock()
        self.downloading = 0.0
        """The seconds that went to downloads, which do not count."""

    @property
    def used(self) -> float:
        return self.clock() - self._start - self.downloading

    @property
    def to_save(self) -> float:
        """The seconds that work which is stopped gets for a checkpoint."""
        return min(_SHARE_TO_SAVE * self.seconds, _MOST_SECONDS_TO_SAVE)

    @property
    def left(self) -> float:
        return self.seconds - self.used - self.to_save - _SECONDS_TO_EXIT

    def least_for(self, work: float) -> float:
        """Return the least budget that leaves so many seconds from now, on a slower day too."""
        return _MARGIN * (self.used + work) + _SECONDS_TO_EXIT
