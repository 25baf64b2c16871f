"""Reporters that wrap or replace the user's."""

from collections.abc import Callable
from contextlib import AbstractContextManager

from clefkit.api import Reporter
from clefkit.notebook import NotebookReporter, in_notebook


def default_reporter() -> Reporter:
    """The reporter of a Python call that was given none."""
    return NotebookReporter() if in_notebook() else Reporter()


class WarningLog(Reporter):
    """Passes each warning on once, and keeps it for the run's manifest or the report."""

    def __init__(self, reporter: Reporter | None) -> None:
        self._reporter = reporter or default_reporter()
        self.warnings: list[str] = []

    def note(self, message: str) -> None:
        self._reporter.note(message)

    def warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.append(message)
            self._reporter.warn(message)

    def progress(
        self, description: str, total: int
    ) -> AbstractContextManager[Callable[[int], None]]:
        return self._reporter.progress(description, total)


class SilentReporter(Reporter):
    def note(self, message: str) -> None:
        pass

    def warn(self, message: str) -> None:
        pass
