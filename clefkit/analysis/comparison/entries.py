"""Opens the runs, files and sweeps to compare, and scores them with the same metrics and labels."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from clefkit.analysis.comparison.results import ComparedPoint
from clefkit.api import Metric, Reporter
from clefkit.data.discovery.names import TrackChoice
from clefkit.data.ids import first_few
from clefkit.errors import ClefkitError, UsageError
from clefkit.output import one_line
from clefkit.scoring.editions import EditionChoice
from clefkit.scoring.gold import source_run, unseen_part
from clefkit.scoring.measure import Gold, MetricSuite, Scores, measure
from clefkit.scoring.prediction_file import PredictionFile, open_prediction_file
from clefkit.scoring.score import check_predictions, refuse_fatal
from clefkit.store.runs import PathLike, Run, data_folder_of
from clefkit.store.sweeps import Sweep, find_sweep, open_sweep


@dataclass(frozen=True)
class Entry:
    """A run or file in a comparison."""

    name: str
    file: PredictionFile

    @property
    def run(self) -> Run | None:
        """The run whose predictions for the validation split these are."""
        return self.file.valid_run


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
    given = _listed(given)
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


def open_entries(
    sources: Sequence[PathLike] | PathLike,
    edition: EditionChoice,
    runs: PathLike | None,
    reporter: Reporter | None,
    *,
    track: TrackChoice | None,
    encoding: str | None,
    column: str | None,
    ids_from: PathLike | None,
) -> list[Entry]:
    """Open the runs and files, which must be readable, distinct and of one task."""
    files: list[PredictionFile] = []
    for source in _listed(sources):
        first_run = next((file.table.path for file in files if file.run), None)
        files.append(
            open_prediction_file(
                source,
                edition,
                runs,
                reporter,
                track=track,
                encoding=encoding,
                column=column,
                ids_from=ids_from or first_run,
            )
        )
    if not files:
        raise UsageError("Name at least one run or file.")
    first = files[0].table
    for at, table in enumerate(file.table for file in files):
        refuse_fatal(table.path, table.findings)
        if table.task != first.task:
            raise ClefkitError(
                f"{first.path} holds {first.task}, and {table.path} holds {table.task}. "
                "Compare one task at a time."
            )
        if any(table.path.samefile(earlier.table.path) for earlier in files[:at]):
            raise UsageError(f"{table.path} is given twice.")
    # A file with no run takes the first run's edition. A shared cache gives each warning once.
    default = next((file for file in files if file.run), files[0])
    files = [file if file.run else replace(file, edition=default.edition) for file in files]
    return [
        Entry(name, replace(file, cache=default.cache))
        for name, file in zip(_names(files), files, strict=True)
    ]


def choose_suite(entries: Sequence[Entry], metrics: Sequence[str | Metric]) -> MetricSuite:
    """Take the named metrics, else the edition's that need no model."""
    suites = [
        MetricSuite.choose(entry.file.edition, entry.file.table.task, metrics) for entry in entries
    ]
    suites = [suite if metrics else suite.cheap() for suite in suites]
    require_same_signatures(
        entries,
        (
            {metric.name: suite.signature(metric) for metric in (*suite.metrics, *suite.ranked)}
            for suite in suites
        ),
    )
    return suites[0]


def require_same_signatures(
    entries: Sequence[Entry], signatures: Iterable[Mapping[str, str]]
) -> None:
    ours, *others = signatures
    for entry, theirs in zip(entries[1:], others, strict=True):
        for metric in {**ours, **theirs}:
            if ours.get(metric) != theirs.get(metric):
                raise ClefkitError(
                    f"The signatures of {metric} differ: '{entries[0].name}' has "
                    f"{ours.get(metric, 'none')}, and '{entry.name}' has "
                    f"{theirs.get(metric, 'none')}. Pass --edition YEAR to score all alike."
                )


def choose_main_file(entries: Sequence[Entry], *, stated: bool) -> PredictionFile:
    """Return the file whose run and data supply the gold labels for every entry.

    Unless the user `stated` which labels to use, all runs must have been built on the same ones.
    """
    runs = [(entry, entry.run) for entry in entries if entry.run]
    for entry, run in runs if not stated else ():
        if run.manifest.data.valid_labels != runs[0][1].manifest.data.valid_labels:
            raise ClefkitError(
                f"'{runs[0][0].name}' and '{entry.name}' were scored against different gold "
                "labels. If they are about the same images, pass --gold FILE to score both on "
                "that, or --track to score a track that both have."
            )
    with_data = [entry for entry, run in runs if data_folder_of(run).is_dir()]
    return [*with_data, *(entry for entry, _ in runs), *entries][0].file


def score_entries(
    entries: Sequence[Entry], gold: Gold, suite: MetricSuite
) -> tuple[Gold, list[Scores]]:
    """Return the part of `gold` that no entry has seen, and each entry's scores on it."""
    for entry in entries:  # All of them first, as a metric may take hours.
        check_predictions(entry.file, gold, prefix=f"{entry.name}: ")
    gold = unseen_part(gold, {entry.name: entry.file for entry in entries})
    return gold, [
        measure(entry.file.table.labels, gold, suite, entry.file.cache) for entry in entries
    ]


def repeat_build_warnings(entries: Sequence[Entry]) -> None:
    """Repeat each build's warnings, such as of random weights, as they qualify its scores."""
    affected: dict[str, list[str]] = {}
    for entry in entries:
        for warning in run.manifest.warnings if (run := source_run(entry.file)) else ():
            affected.setdefault(warning, []).append(f"'{entry.name}'")
    for warning, names in affected.items():
        entries[0].file.reporter.warn(f"From the build of {', '.join(names)}: {warning}")


def _names(files: Sequence[PredictionFile]) -> list[str]:
    """Name each file, or its run, by the shortest unique ending of its path."""
    paths = [
        (file.valid_run.folder if file.valid_run else file.table.path.absolute()).parts
        for file in files
    ]

    def shortest(parts: tuple[str, ...]) -> str:
        for length in range(1, len(parts)):
            if sum(other[-length:] == parts[-length:] for other in paths) == 1:
                return "/".join(parts[-length:])
        return str(Path(*parts))

    return [one_line(shortest(parts)) for parts in paths]


def _listed(given: Sequence[PathLike] | PathLike) -> Sequence[PathLike]:
    return [given] if isinstance(given, str) or not isinstance(given, Sequence) else given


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
