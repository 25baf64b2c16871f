"""Replaces each sweep in a comparison with its runs, grouped by the points of its grid."""

from collections.abc import Sequence
from dataclasses import dataclass

from clefkit.analysis.comparison.results import ComparedPoint
from clefkit.api import Reporter
from clefkit.data.ids import first_few
from clefkit.errors import ClefkitError
from clefkit.escaping import one_line
from clefkit.store.runs import PathLike
from clefkit.store.sweeps import Sweep, find_sweep, open_sweep


@dataclass(frozen=True)
class Group:
    """The entries that make one system: a run, a file, or the seeds of a point."""

    entries: Sequence[int]
    """Their positions in the comparison."""
    name: str | None = None
    """Default: the entry's."""
    point: ComparedPoint | None = None


def expand_sweeps(
    given: Sequence[PathLike] | PathLike, runs: PathLike | None, reporter: Reporter
) -> tuple[list[PathLike], list[Group]]:
    """Return the runs and files to score, and the systems that they make."""
    if isinstance(given, str) or not isinstance(given, Sequence):
        given = [given]
    folders = [find_sweep(source, runs) for source in given]
    names = [folder.name for folder in folders if folder]
    sources: list[PathLike] = []
    groups = []
    for source, folder in zip(given, folders, strict=True):
        if not folder:
            groups.append(Group([len(sources)]))
            sources.append(source)
            continue
        sweep = open_sweep(folder)
        _check_finished(sweep, reporter)
        title = sweep.name if names.count(sweep.name) == 1 else str(source)
        points = [point for point in sweep.points if point.finished]
        best = sweep.best if len(points) > 1 else None
        for point in points:
            name = f"{title} {point.label}".strip() if len(given) > 1 else point.label or title
            compared = ComparedPoint(
                sweep=sweep.name,
                options=point.options,
                runs=[run.name for run in point.finished],
                best_on_tune=point is best,
            )
            positions = range(len(sources), len(sources) + len(point.finished))
            groups.append(Group(positions, one_line(name), compared))
            sources += [run.folder for run in point.finished]
    return sources, groups


def _check_finished(sweep: Sweep, reporter: Reporter) -> None:
    by_cause: dict[str, list[str]] = {}
    for one in sweep.runs:
        if not one.run:
            by_cause.setdefault(one.error or "Repeat the sweep to go on.", []).append(one.name)
    for cause, names in by_cause.items():
        reporter.warn(f"The sweep '{sweep.name}' lacks {first_few(names)}. {cause}")
    if not any(one.run for one in sweep.runs):
        raise ClefkitError(f"The sweep '{sweep.name}' has no finished run. Repeat its command.")
