"""Opens the runs and files to compare, and scores them all in one way on one set of labels."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from clefkit.api import Reporter
from clefkit.data.discovery.names import TrackChoice
from clefkit.data.ids import name_some
from clefkit.errors import ClefkitError, UsageError
from clefkit.escaping import one_line
from clefkit.scoring.measure import Gold, Scores, measure
from clefkit.scoring.prediction_file import PredictionFile, open_subject
from clefkit.scoring.scores import check_predictions, refuse_fatal
from clefkit.scoring.suite import MetricSuite
from clefkit.store.runs import SUBMISSION_TABLE, SUBMISSION_ZIP, VALID_PREDICTIONS, PathLike, Run


@dataclass(frozen=True)
class Entry:
    name: str
    subject: PredictionFile

    @property
    def run(self) -> Run | None:
        """The run whose predictions for the validation split these are."""
        return _run_of(self.subject)

    @property
    def maker(self) -> Run | None:
        """The run that wrote the file, for whichever split."""
        is_submission = self.subject.table.path.name in (SUBMISSION_TABLE, SUBMISSION_ZIP)
        return self.subject.run if is_submission else self.run

    def fitted_on(self) -> list[str]:
        seen = self.maker.fitted_on if self.maker else frozenset()
        return [image_id for image_id in self.subject.table.labels if image_id in seen]


def open_entries(
    sources: Sequence[PathLike] | PathLike,
    edition: str | int | None,
    runs: PathLike | None,
    reporter: Reporter,
    *,
    track: TrackChoice | None,
    encoding: str | None,
    column: str | None,
) -> list[Entry]:
    listed = (
        sources if isinstance(sources, Sequence) and not isinstance(sources, str) else [sources]
    )
    subjects = [
        open_subject(
            one,
            edition,
            (VALID_PREDICTIONS,),
            runs,
            reporter,
            track=track,
            encoding=encoding,
            column=column,
        )
        for one in listed
    ]
    if not subjects:
        raise UsageError("Name at least one run or file.")
    first = subjects[0].table
    for at, table in enumerate(subject.table for subject in subjects):
        refuse_fatal(table.path, list(table.findings))
        if table.task != first.task:
            raise ClefkitError(
                f"{first.path} holds {first.task}, and {table.path} holds {table.task}. "
                "Compare one task at a time."
            )
        if any(table.path.samefile(earlier.table.path) for earlier in subjects[:at]):
            raise UsageError(f"{table.path} is given twice.")
    # A plain file is held to the rules of the runs beside it. One cache says each warning once.
    leader = next((subject for subject in subjects if subject.run), subjects[0])
    return [
        Entry(name, replace(one, edition=(one if one.run else leader).edition, cache=leader.cache))
        for name, one in zip(_names(subjects), subjects, strict=True)
    ]


def choose_panel(entries: Sequence[Entry], metrics: Sequence[str]) -> MetricSuite:
    """Take the named metrics, else the edition's that need no model."""
    specs = [metrics] if isinstance(metrics, str) else metrics
    panels = [
        MetricSuite.choose(one.subject.edition, one.subject.table.task, specs) for one in entries
    ]
    panels = [panel if specs else panel.cheap() for panel in panels]
    require_same_signatures(
        entries, ({one.name: panel.signature(one) for one in panel.metrics} for panel in panels)
    )
    return panels[0]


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
                    f"{theirs.get(metric, 'none')}. Pass --edition YEAR to score all in one way."
                )


def holder_of_gold(entries: Sequence[Entry], *, stated: bool) -> PredictionFile:
    """Return the subject through which to find the gold labels, which may have been `stated`."""
    runs = [(entry, entry.run) for entry in entries if entry.run]
    for entry, run in runs if not stated else ():
        if run.manifest.data.valid_labels != runs[0][1].manifest.data.valid_labels:
            raise ClefkitError(
                f"'{runs[0][0].name}' and '{entry.name}' were scored against different gold "
                "labels. If they are about the same images, pass --gold FILE to score both on "
                "that, or --track to score a track that both have."
            )
    with_data = [entry for entry, run in runs if run.data_folder.is_dir()]
    return [*with_data, *(entry for entry, _ in runs), *entries][0].subject


def score_entries(entries: Sequence[Entry], gold: Gold, panel: MetricSuite) -> list[Scores]:
    """Check every entry before any is scored, as a metric may take hours."""
    for entry in entries:
        check_predictions(entry.subject, gold, prefix=f"{entry.name}: ")
    return [measure(one.subject.table.labels, gold, panel, one.subject.cache) for one in entries]


def warn_of_fitted_images(entries: Sequence[Entry]) -> None:
    for entry in entries:
        if seen := entry.fitted_on():
            entry.subject.cache.reporter.warn(
                f"'{entry.name}' was fitted or tuned on {len(seen):,} of these images, which "
                f"flatters its scores: {name_some(seen)}."
            )


def repeat_warnings_of_builds(entries: Sequence[Entry]) -> None:
    """Random weights or unreadable images bear on a score wherever it is shown."""
    makers: dict[str, list[str]] = {}
    for entry in entries:
        for warning in entry.maker.manifest.warnings if entry.maker else ():
            makers.setdefault(warning, []).append(f"'{entry.name}'")
    for warning, names in makers.items():
        entries[0].subject.cache.reporter.warn(f"From the build of {', '.join(names)}: {warning}")


def _run_of(subject: PredictionFile) -> Run | None:
    """Another file that lies in a run's folder is not that run's work."""
    return subject.run if subject.table.path.name == VALID_PREDICTIONS else None


def _names(subjects: Sequence[PredictionFile]) -> list[str]:
    """Name each by the shortest ending of its path that tells it from the others."""
    paths = [
        (run.folder if (run := _run_of(subject)) else subject.table.path.absolute()).parts
        for subject in subjects
    ]

    def shortest(parts: tuple[str, ...]) -> str:
        for length in range(1, len(parts)):
            if sum(other[-length:] == parts[-length:] for other in paths) == 1:
                return "/".join(parts[-length:])
        return str(Path(*parts))

    return [one_line(shortest(parts)) for parts in paths]
