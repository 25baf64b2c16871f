"""Opens the runs and files to compare, and scores them with the same metrics and labels."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

from clefkit.api import Metric, Reporter
from clefkit.data.discovery.names import TrackChoice
from clefkit.errors import ClefkitError, UsageError
from clefkit.output import one_line
from clefkit.scoring.editions import EditionChoice
from clefkit.scoring.gold import source_run, unseen_part
from clefkit.scoring.measure import Gold, MetricSuite, Scores, measure
from clefkit.scoring.prediction_file import PredictionFile, ScoredSplit, open_prediction_file
from clefkit.scoring.score import check_predictions, refuse_fatal
from clefkit.store.runs import PathLike, Run, data_folder_of


@dataclass(frozen=True)
class Entry:
    """A run or file in a comparison."""

    name: str
    file: PredictionFile

    @property
    def run(self) -> Run | None:
        """The run whose predictions for the scored split these are."""
        return self.file.scored_run


def open_entries(
    sources: Sequence[PathLike] | PathLike,
    edition: EditionChoice,
    runs: PathLike | None,
    reporter: Reporter | None,
    *,
    split: ScoredSplit | None,
    track: TrackChoice | None = None,
    encoding: str | None = None,
    column: str | None = None,
    ids_from: PathLike | None = None,
) -> list[Entry]:
    """Open the runs and files, which must be readable, distinct and of one task."""
    files: list[PredictionFile] = []
    for source in as_list(sources):
        first_run = next((file.table.path for file in files if file.run), None)
        files.append(
            open_prediction_file(
                source,
                edition,
                runs,
                reporter,
                split=split,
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
    if len({file.split for file in files}) > 1:
        raise UsageError("Only some of these are predictions for tune. Pass --split tune.")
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
    for (first, _), (entry, _) in pairwise(runs):
        ours, theirs = first.file, entry.file
        has_same_ids = ours.table.labels.keys() == theirs.table.labels.keys()
        if ours.split == "tune" and not ours.track and not has_same_ids:
            raise ClefkitError(
                f"'{first.name}' and '{entry.name}' have different tune splits. Build both on "
                "the same data, with the same split options."
            )
        if not stated and len({ours.labels_at_build, theirs.labels_at_build} - {""}) > 1:
            raise ClefkitError(
                f"'{first.name}' and '{entry.name}' were scored against different gold "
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
        (file.scored_run.folder if file.scored_run else file.table.path.absolute()).parts
        for file in files
    ]

    def shortest(parts: tuple[str, ...]) -> str:
        for length in range(1, len(parts)):
            if sum(other[-length:] == parts[-length:] for other in paths) == 1:
                return "/".join(parts[-length:])
        return str(Path(*parts))

    return [one_line(shortest(parts)) for parts in paths]


def as_list(given: Sequence[PathLike] | PathLike) -> Sequence[PathLike]:
    return [given] if isinstance(given, str) or not isinstance(given, Sequence) else given
