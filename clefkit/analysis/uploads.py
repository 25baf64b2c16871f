"""The recorded uploads of all runs, as a table for each task."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from clefkit.analysis.score_table import MISSING, Row, Score, ScoreTable
from clefkit.api import Reporter, Task
from clefkit.errors import ClefkitError, UsageError, did_you_mean
from clefkit.output import default_reporter, for_latex, for_markdown
from clefkit.store.keys import file_digest
from clefkit.store.leaderboard import Leaderboard, column_of
from clefkit.store.runs import PathLike, Run, list_runs
from clefkit.store.submissions import completed, leaderboard_of, read_submissions
from clefkit.tasks import TASKS

_EARLIER = "* An earlier upload of the run, with the tune and valid scores recorded for it, if any."


@dataclass(frozen=True, kw_only=True)
class Upload:
    """One recorded upload, with its scores on tune, valid and test."""

    run: str
    task: Task
    edition: str | None
    submission_id: str | None
    note: str
    tune: dict[str, float]
    """As when the upload was recorded. Empty, like `valid`, if that is not known."""
    valid: dict[str, float]
    test: dict[str, float]
    """The leaderboard's scores."""
    is_current: bool
    """False if the run's upload has changed since."""
    upload_sha256: str
    recorded: datetime

    @property
    def scores(self) -> dict[str, dict[str, float]]:
        return {"tune": self.tune, "valid": self.valid, "test": self.test}


@dataclass(frozen=True)
class Uploads:
    """The recorded uploads of all runs."""

    uploads: list[Upload]
    """In the order in which they were recorded."""

    @property
    def counts(self) -> dict[Task, int]:
        """The number of uploads for each task. The copies of a run share their records."""
        distinct = {(sent.task, sent.upload_sha256, sent.recorded) for sent in self.uploads}
        return {task: sum(task == own for own, *_ in distinct) for task in TASKS}

    def render(self, form: Literal["markdown", "latex", "csv"]) -> str:
        """Return a table for each task. A CSV file has one for both."""
        if form == "csv":
            return self._as_csv()
        if form == "markdown":
            parts = (f"{for_markdown(text)}\n\n{t.as_markdown()}" for _, text, t in self.tables())
        elif form == "latex":
            parts = (
                "% Needs \\usepackage{booktabs}.\n"
                + table.as_latex(for_latex(text), f"tab:uploads-{task}")
                for task, text, table in self.tables()
            )
        else:
            hint = did_you_mean(form, ("markdown", "latex", "csv"))
            raise UsageError(f"There is no format '{form}'. {hint}")
        return "\n".join(parts)

    def tables(self) -> Iterable[tuple[Task, str, ScoreTable]]:
        """Yield each task that has uploads, with a caption that counts them, and their table."""
        for task, count in self.counts.items():
            if not (uploads := [sent for sent in self.uploads if sent.task == task]):
                continue
            rows = [
                Row(
                    [
                        sent.run if sent.is_current else f"{sent.run} *",
                        sent.submission_id or MISSING,
                        sent.note,
                    ],
                    sent.scores,
                )
                for sent in uploads
            ]
            caption = f"{task.capitalize()}: {count:,} upload{'s' * (count != 1)}."
            if not all(sent.is_current for sent in uploads):
                caption += f" {_EARLIER}"
            columns = score_columns(rows, _leaderboards(uploads))
            yield task, caption, ScoreTable(["run", "ID", "note"], columns, rows)

    def _as_csv(self) -> str:
        rows = [
            Row(
                [
                    *(sent.run, sent.submission_id or "", sent.note, sent.task),
                    *(str(sent.is_current).lower(), sent.recorded.isoformat(timespec="seconds")),
                ],
                sent.scores,
            )
            for sent in self.uploads
        ]
        headings = ["run", "ID", "note", "task", "is_current", "recorded"]
        return ScoreTable(headings, score_columns(rows, _leaderboards(self.uploads)), rows).as_csv()


def list_uploads(*, runs: PathLike | None = None, reporter: Reporter | None = None) -> Uploads:
    """Return every upload that is recorded in the runs folder, with its scores on each split."""
    reporter, found = reporter or default_reporter(), []
    for run in list_runs(runs=runs, reporter=reporter):
        try:
            found += uploads_of(run)
        except ClefkitError as error:
            reporter.warn(f"The uploads of '{run.name}' are left out. {error}")
    return Uploads(sorted(found, key=lambda sent: sent.recorded.timestamp()))


def uploads_of(run: Run) -> list[Upload]:
    """Return a run's recorded uploads, the earlier ones too."""
    stored = read_submissions(run)
    current = file_digest(run.upload) if stored and run.upload else None
    uploads = []
    for submission in (completed(entry, run, current) for entry in stored):
        leaderboard = leaderboard_of(submission, run)
        uploads.append(
            Upload(
                run=run.name,
                task=leaderboard.task,
                edition=leaderboard.edition or None,
                submission_id=submission.submission_id,
                note=submission.note,
                tune=submission.tune,
                valid=submission.valid,
                test=leaderboard.renamed(submission.scores),
                is_current=submission.upload_sha256 == current,
                upload_sha256=submission.upload_sha256,
                recorded=submission.recorded,
            )
        )
    return sorted(uploads, key=lambda sent: sent.recorded.timestamp())


def score_columns(rows: Sequence[Row], leaderboards: Sequence[Leaderboard]) -> list[Score]:
    """Return a column for each score that a row has, and always one for the ranking's on test."""
    known = {name: own.title for board in leaderboards for name, own in board.columns.items()}
    splits: dict[str, list[Mapping[str, float]]] = {}
    for split, scores in (item for row in rows for item in row.scores.items()):
        splits.setdefault(split, []).append(scores)
    ranking = [name for board in leaderboards for name in list(board.columns)[:1]]
    columns = []
    for split, of_split in splits.items():
        names = [*(ranking if split == "test" else ()), *(name for s in of_split for name in s)]
        ordered = dict.fromkeys([*(name for name in known if name in names), *names])
        columns += [Score(split, name, known.get(name, column_of(name).title)) for name in ordered]
    return columns


def _leaderboards(uploads: Iterable[Upload]) -> list[Leaderboard]:
    return [Leaderboard.of(*key) for key in dict.fromkeys((u.edition, u.task) for u in uploads)]
