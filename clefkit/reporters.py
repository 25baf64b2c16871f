"""Reporters that wrap or replace the user's."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from clefkit.api import Reporter
from clefkit.notebook import NotebookReporter, in_notebook


def default_reporter() -> Reporter:
    """The reporter of a Python call that was given none."""
    return NotebookReporter() if in_notebook() else Reporter()


class WarningLog(Reporter):
    """Passes each warning on once, and keeps it for the run's manifest or the report."""

    def __init__(self, reporter: Reporter | None) -> None:
        self._reporter = reporter or default_reporter()
        self._progress = self._reporter
        self.warnings: list[str] = []

    def note(self, message: str) -> None:
        self._progress.note(message)

    def warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.append(message)
            self._reporter.warn(message)

    def progress(
        self, description: str, total: int
    ) -> AbstractContextManager[Callable[[int], None]]:
        return self._progress.progress(description, total)

    @contextmanager
    def only_progress(self, description: str, total: int) -> Iterator[Callable[[int], None]]:
        """Show this bar in place of the notes and bars of the many small steps in the block."""
        with self.progress(description, total) as advance:
            shown, self._progress = self._progress, SilentReporter()
            try:
                yield advance
            finally:
                self._progress = shown


class SilentReporter(Reporter):
    def note(self, message: str) -> None:
        pass

    def warn(self, message: str) -> None:
        pass
