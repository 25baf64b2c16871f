"""Holds back Ctrl-C and SIGTERM until training has saved its place."""

import signal
import threading
from types import FrameType, TracebackType
from typing import Self


class HeldSignals:
    """The first signal is raised again when the block ends. A second Ctrl-C acts at once."""

    def __enter__(self) -> Self:
        self.received: int | None = None
        # Only the main thread may set handlers, and only it gets signals.
        main = threading.current_thread() is threading.main_thread()
        handlers = {one: signal.getsignal(one) for one in (signal.SIGINT, signal.SIGTERM) if main}
        self._before = {one: h for one, h in handlers.items() if h not in (None, signal.SIG_IGN)}
        for number in self._before:
            signal.signal(number, self._hold)
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, trace: TracebackType | None
    ) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)
        if self.received:
            signal.raise_signal(self.received)

    def _hold(self, number: int, frame: FrameType | None) -> None:
        if self.received == number == signal.SIGINT:
            self.received = None
            raise KeyboardInterrupt
        self.received = number
