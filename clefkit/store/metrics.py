"""Logged metrics: the format of `metrics.jsonl`, and what one cached step keeps of them."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from clefkit.api import Reporter
from clefkit.api.limits import parse_json
from clefkit.errors import ClefkitError, brief_cause
from clefkit.store.files import check_format, write_bytes
from clefkit.store.step_files import Step

METRICS = "metrics.jsonl"
METRICS_FORMAT = 1


@dataclass(frozen=True, kw_only=True)
class Point:
    """One line of the file: a point of a curve, or a final score, which has no step."""

    stage: str | None = None
    """None for the run's own scores, and inside the cache, where runs share a fit."""
    name: str
    value: float | None
    """None for NaN and infinity, which JSON lacks."""
    step: int | None = None
    unit: str | None = None
    """What `step` counts: `step` or `epoch`."""


class FitListener(Protocol):
    def fit_started(self, stage: str) -> Callable[[Sequence[Point]], None]:
        """Return the function that takes the fit's points as they are logged."""

    def fit_finished(self, stage: str, step: Step) -> None:
        """Take note of a finished fit, even one that was reused and so never started."""


def finite_or_none(value: float) -> float | None:
    return value if math.isfinite(value) else None


def as_lines(points: Iterable[Point]) -> bytes:
    lines = (json.dumps({"format": METRICS_FORMAT, **vars(point)}) for point in points)
    return "".join(f"{line}\n" for line in lines).encode()


def append(path: Path, points: Sequence[Point], reporter: Reporter) -> None:
    """Append points to a log. If the disk is full, warn and go on: they are also in memory."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as file:
            file.write(as_lines(points))
    except OSError as error:
        reporter.warn(f"{path} cannot be written ({brief_cause(error)}). Training goes on.")


def logged_in(step: Step, reporter: Reporter) -> list[Point]:
    points, path = [], step.record.with_name(METRICS)
    try:
        for point in _read(path):
            points.append(point)
    except (ValueError, TypeError, KeyError):
        reporter.warn(
            f"{path} is damaged at line {len(points) + 1}, so this run's curves are incomplete. "
            "The fitted model is not affected."
        )
    return points


class StepMetrics:
    """The points of a running step, with one value for each name and step."""

    def __init__(self, file: Path, resumes: bool, reporter: Reporter) -> None:
        """Log to `file`, which survives a crash. If the step `resumes`, start from its points."""
        self._file = file
        self._reporter = reporter
        self._listener: Callable[[Sequence[Point]], None] = lambda points: None
        self._points: dict[tuple[str, int | None], Point] = {}
        with suppress(ValueError, TypeError, KeyError):  # The crash may have cut the last line.
            for point in _read(file) if resumes else ():
                self._points[point.name, point.step] = point
        self._interrupted = {name for name, _ in self._points}
        """The curves that have not been continued since the crash."""
        self._rewrite()

    def send_to(self, listener: Callable[[Sequence[Point]], None]) -> None:
        self._listener = listener
        listener(list(self._points.values()))

    def add(self, points: Sequence[Point]) -> None:
        for point in points:
            if point.name in self._interrupted:
                self._rewind(point.name, point.step or 0)
            self._points[point.name, point.step] = point
        if points:
            append(self._file, points, self._reporter)
            self._listener(points)

    def start_afresh(self) -> None:
        """Drop the points from before the crash, as there is no checkpoint to go on from."""
        for name in list(self._interrupted):
            self._rewind(name, -math.inf)

    def store(self, folder: Path) -> None:
        if self._points:
            write_bytes(folder / METRICS, as_lines(self._points.values()))

    def close(self) -> None:
        """Call this once the step is committed."""
        self._file.unlink(missing_ok=True)

    def _rewind(self, name: str, step: float) -> None:
        """Drop what was logged after the checkpoint, as that work is being done again."""
        self._interrupted.remove(name)
        self._points = {
            key: point
            for key, point in self._points.items()
            if point.name != name or (point.step or 0) < step
        }
        self._rewrite()

    def _rewrite(self) -> None:
        with suppress(OSError, ClefkitError):  # A full disk, of which `append` warns.
            if self._points:
                write_bytes(self._file, as_lines(self._points.values()))
            else:
                self._file.unlink(missing_ok=True)


def _read(path: Path) -> Iterator[Point]:
    for line in path.read_bytes().splitlines() if path.is_file() else ():
        if line.strip():
            stored = parse_json(line)
            check_format(path, stored["format"], METRICS_FORMAT)
            yield Point(**{field: stored[field] for field in ("name", "value", "step", "unit")})
