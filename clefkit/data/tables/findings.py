"""Findings: the faults and doubts that reading or checking a file turns up, grouped by cause."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from clefkit.api import Reporter
from clefkit.errors import ClefkitError

_PLACES_SHOWN = 5
_DETAIL_LENGTH = 120


class Severity(StrEnum):
    REJECTED = "rejected"
    """The upload would be rejected or misread."""
    CRASH = "crash"
    """The upload would pass the format check, and then crash the scorer."""
    DOUBT = "doubt"
    """It would be scored, but looks wrong."""


@dataclass(frozen=True)
class Cause:
    message: str
    severity: Severity = Severity.REJECTED
    repairable: bool = True
    """Whether the file's meaning is still certain, so that `--fix` can repair it."""
    inferred: bool = False
    """Whether the reader had to guess, which deserves a warning even in gold labels."""
    upload_only: bool = False
    """Whether it breaks only a rule for uploads, so that the file can still be scored."""


class Place(NamedTuple):
    line: int | None
    detail: str

    def __str__(self) -> str:
        return ": ".join(filter(None, [f"line {self.line}" if self.line else "", self.detail]))


@dataclass(frozen=True)
class Finding:
    """One cause, with every place where it occurs."""

    cause: Cause
    places: list[Place] = field(default_factory=list)

    @property
    def fatal(self) -> bool:
        """Whether the file's predictions cannot be known."""
        return self.cause.severity is Severity.REJECTED and not self.cause.repairable

    def __str__(self) -> str:
        shown = [text for place in self.places[:_PLACES_SHOWN] if (text := str(place))]
        if (more := len(self.places) - _PLACES_SHOWN) > 0:
            shown.append(f"and {more:,} more")
        return self.cause.message + (f" ({'; '.join(shown)})" if shown else "")


class Findings:
    """Collects findings by cause, so that a fault on thousands of rows makes one entry."""

    def __init__(self) -> None:
        self._by_cause: dict[Cause, Finding] = {}

    def add(self, cause: Cause, line: int | None = None, detail: str = "") -> None:
        if len(detail) > _DETAIL_LENGTH:
            detail = detail[:_DETAIL_LENGTH] + "..."
        self._by_cause.setdefault(cause, Finding(cause)).places.append(Place(line, detail))

    def count(self, cause: Cause) -> int:
        return len(self._by_cause[cause].places) if cause in self._by_cause else 0

    def __iter__(self) -> Iterator[Finding]:
        return iter(self._by_cause.values())

    @property
    def fatal(self) -> list[Finding]:
        return [finding for finding in self if finding.fatal]

    def require_usable(self, path: Path, reporter: Reporter | None) -> None:
        """Raise if a finding is fatal. Otherwise warn of each guess, such as the encoding."""
        if self.fatal:
            raise ClefkitError(f"{path} cannot be used:{bullets(self.fatal)}")
        for finding in self:
            if reporter and finding.cause.inferred:
                reporter.warn(f"{path}: {finding}")


def fatal(message: str) -> Cause:
    return Cause(message, repairable=False)


def doubt(message: str) -> Cause:
    return Cause(message, Severity.DOUBT, repairable=False)


def bullets(items: Iterable[object]) -> str:
    return "".join(f"\n  - {item}" for item in items)
