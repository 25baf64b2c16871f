"""Turns a sweep's points into systems to compare, and finds its leaders on tune."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from clefkit.analysis.comparison.entries import (
    as_list,
    choose_main_file,
    choose_suite,
    open_entries,
    score_entries,
)
from clefkit.analysis.comparison.results import RESAMPLES, SIGNIFICANCE, ComparedPoint
from clefkit.analysis.comparison.significance import Resampling, paired_test
from clefkit.api import Reporter
from clefkit.data.ids import first_few
from clefkit.errors import ClefkitError
from clefkit.output import SilentReporter, one_line
from clefkit.scoring.gold import find_gold
from clefkit.store.runs import PathLike
from clefkit.store.sweeps import Sweep, SweepPoint, find_sweep, open_sweep, rankings_of


def sweep_leaders(sweep: Sweep) -> list[SweepPoint]:
    """Return the best point on tune, then those that tune cannot separate from it.

    The test is that of `compare`. It needs no correction: a sole leader must beat every point.
    """
    points = rankings_of(sweep)[0] if sweep.best else []
    if len(points) < 2:
        return points
    entries = open_entries(
        [run.folder for point in points for run in point.finished],
        None,
        None,
        SilentReporter(),
        split="tune",
    )
    suite = choose_suite(entries, ())
    gold = find_gold(choose_main_file(entries, stated=False), None, None, None)
    _, scores = score_entries(entries, gold, replace(suite, metrics=suite.metrics[:1], ranked=()))
    metric, in_order = next(iter(scores[0].per_image)), iter(scores)
    best, *others = ([next(in_order) for _ in point.finished] for point in points)
    resampling, leaders = Resampling(resamples=RESAMPLES, seed=0), points[:1]
    for point, seeds in zip(points[1:], others, strict=True):
        tested = paired_test(metric, seeds, best, resampling)
        if tested is None or tested[1] > SIGNIFICANCE:
            leaders.append(point)
    return leaders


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
    given = as_list(given)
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
        leaders = []
        with suppress(ClefkitError):  # The table's notes say that the best was not tested.
            leaders = sweep_leaders(sweep) if best else []
        for point in points:
            name = f"{title} {point.label}".strip() if len(given) > 1 else point.label or title
            compared = ComparedPoint(
                sweep=sweep.name,
                options=point.options,
                runs=[run.name for run in point.finished],
                best_on_tune=point is best,
                leader_on_tune=any(point is leader for leader in leaders),
            )
            positions = range(len(sources), len(sources) + len(point.finished))
            groups.append(Group(positions, one_line(name), compared))
            sources += [run.folder for run in point.finished]
    return sources, groups


def _check_finished(sweep: Sweep, reporter: Reporter) -> None:
    by_cause: dict[str, list[str]] = {}
    for planned in sweep.runs:
        if not planned.run:
            by_cause.setdefault(planned.error or "Repeat the sweep to go on.", []).append(
                planned.name
            )
    for cause, names in by_cause.items():
        reporter.warn(f"The sweep '{sweep.name}' lacks {first_few(names)}. {cause}")
    if not any(planned.run for planned in sweep.runs):
        raise ClefkitError(f"The sweep '{sweep.name}' has no finished run. Repeat its command.")
