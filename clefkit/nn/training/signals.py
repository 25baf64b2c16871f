"""Defers Ctrl-C and SIGTERM until training has saved a checkpoint."""

import signal
import threading
from typing import Self


class DeferredSignals:
    """The first signal is raised again when the block ends. A second Ctrl-C acts at once.

    With `interrupt`, it first raises KeyboardInterrupt in the block, which can catch that and save.
    """

    def __init__(self, *, interrupt: bool = False) -> None:
        self._interrupt = interrupt

    def __enter__(self) -> Self:
        self.received: int | None = None
        # Only the main thread may set handlers, and only it gets signals.
        is_main = threading.current_thread() is threading.main_thread()
        self._previous_handlers = {
            number: signal.signal(number, self._defer)
            for number in (signal.SIGINT, signal.SIGTERM)
            if is_main and signal.getsignal(number) not in (None, signal.SIG_IGN)
        }
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self._previous_handlers.items():
            signal.signal(number, handler)
        if self.received:
            signal.raise_signal(self.received)

    def _defer(self, number: int, frame: object) -> None:
        if self.received == number == signal.SIGINT:
            self.received = None
            raise KeyboardInterrupt
        is_first, self.received = self.received is None, number
        if self._interrupt and is_first:
            raise KeyboardInterrupt
