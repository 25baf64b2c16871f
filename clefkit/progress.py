"""Progress as text, with its rate and the time left, for where a terminal's bar cannot be drawn."""

import time
from datetime import timedelta

_SECONDS_TO_REPORT_RESUMED = 1


class Meter:
    def __init__(self, description: str, total: int) -> None:
        self.description = description.strip()
        self.total = total
        self.done = 0
        self._started = time.monotonic()
        self._resumed: int | None = None

    def advance(self, count: int) -> None:
        self.done += count
        if self._resumed is None:
            # Resumed work first reports all that it did before, which must not count as speed.
            self._resumed = count if self.seconds < _SECONDS_TO_REPORT_RESUMED else 0

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    @property
    def rate(self) -> float:
        """Items per second, or 0 while that is unknown."""
        seconds = self.seconds
        return (self.done - (self._resumed or 0)) / seconds if seconds else 0.0

    def __str__(self) -> str:
        text = f"{self.description}: {self.done:,} of {self.total:,}"
        if (rate := self.rate) <= 0:
            return text
        speed = f"{rate:,.1f}/s" if rate >= 1 else f"{1 / rate:,.1f} s each"
        left = timedelta(seconds=round(max(0, self.total - self.done) / rate))
        return f"{text}, {speed}, {left} left"
