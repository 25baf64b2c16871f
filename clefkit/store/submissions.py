"""`submissions.json`: what the platform said about a run's uploads."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path

from pydantic import BaseModel, ConfigDict

from clefkit.api import Reporter, Task
from clefkit.api.limits import read_json
from clefkit.errors import ClefkitError, UsageError, did_you_mean
from clefkit.output import one_line
from clefkit.store.files import check_format, write_json
from clefkit.store.keys import file_digest
from clefkit.store.leaderboard import Leaderboard
from clefkit.store.runs import PathLike, Run, open_run, run_folders

SUBMISSIONS = "submissions.json"
_FORMAT = 1


class Submission(BaseModel):
    """One upload to the platform, with what the run was like when it was first recorded."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    upload_sha256: str
    """The upload that was submitted. A rebuild keeps this record, and may change the upload."""
    submission_id: str | None
    scores: dict[str, float]
    """The leaderboard's."""
    recorded: datetime
    note: str = ""
    task: Task | None = None
    """None in a record of an earlier release, which has no `edition`, `tune` or `valid` either."""
    edition: str | None = None
    """None for an edition that is a local class."""
    tune: dict[str, float] = {}
    valid: dict[str, float] = {}


class TakenIdError(ClefkitError):
    """A submission's ID is already recorded for another run."""

    def __init__(self, submission_id: str, folder: Path) -> None:
        super().__init__(f"The ID {submission_id} is already recorded for the run '{folder.name}'.")
        self.submission_id, self.folder = submission_id, folder


def record_submission(
    run: PathLike,
    *,
    submission_id: str | None = None,
    scores: Mapping[str, float] | None = None,
    note: str | None = None,
    replaces: str | None = None,
    runs: PathLike | None = None,
    reporter: Reporter | None = None,
) -> Submission:
    """Keep the platform's submission ID, the official scores and a note with the run's upload.

    A later call adds to the submission with that ID or, given no ID, to the upload's latest.
    `replaces` is an ID that was recorded by mistake: its submission gets `submission_id` instead.
    """
    reporter = reporter or Reporter()
    submission_id = _checked_request(submission_id, scores or {}, note, replaces)
    found = open_run(run, runs=runs)
    if found.upload is None:
        raise ClefkitError(f"The run '{found.name}' has no upload: its data had no test images.")
    upload = file_digest(found.upload)
    submissions = read_submissions(found)
    is_known = any(entry.submission_id == submission_id for entry in submissions)
    if replaces is None:
        earlier = _to_update(submissions, submission_id, upload)
    else:
        earlier = _with_id(submissions, replaces, found)
        if is_known and earlier.submission_id != submission_id:
            raise ClefkitError(f"The run '{found.name}' already has a submission {submission_id}.")
    base = completed(earlier or _new(upload), found, upload)
    leaderboard = leaderboard_of(base, found)
    submission = base.model_copy(
        update={
            "submission_id": submission_id or base.submission_id,
            "scores": leaderboard.renamed(base.scores) | leaderboard.checked(scores or {}),
            "note": base.note if note is None else one_line(" ".join(note.split())),
        }
    )
    if submission_id and not is_known:
        _refuse_if_taken(submission_id, found, reporter)
    _write(found, [*(other for other in submissions if other is not earlier), submission])
    if submission.upload_sha256 != upload:
        reporter.warn(
            f"Submission {submission_id} is of an earlier upload of this run, and stays with that."
        )
    return submission


def forget_submission(
    run: PathLike, submission_id: str, *, runs: PathLike | None = None
) -> Submission:
    """Remove the submission with this ID from the run's records, and return it."""
    found = open_run(run, runs=runs)
    submissions = read_submissions(found)
    wrong = _with_id(submissions, submission_id, found)
    _write(found, [other for other in submissions if other is not wrong])
    return wrong


def read_submissions(run: Run) -> list[Submission]:
    """Return the run's records as they are stored."""
    return _read(run.folder)


def completed(submission: Submission, run: Run, upload: str | None) -> Submission:
    """Add the run's facts to a record that has none, if it is of `upload`, the run's present one.

    An upload that was edited after the build gets no scores, as they are not its own.
    """
    if submission.task or submission.upload_sha256 != upload:
        return submission
    facts: dict[str, object] = {"task": run.manifest.task, "edition": installed_edition(run)}
    if upload in run.manifest.files.values():
        facts |= {"tune": run.tune_scores, "valid": run.scores.scores}
    return submission.model_copy(update=facts)


def installed_edition(run: Run) -> str | None:
    """Return the name of the run's edition, or None if that is a local class."""
    return None if run.manifest.edition_source else run.manifest.edition


def leaderboard_of(submission: Submission, run: Run) -> Leaderboard:
    """Return the leaderboard of the record's own edition and task, or else of the run's."""
    if submission.task:
        return Leaderboard.of(submission.edition, submission.task)
    return Leaderboard.of(installed_edition(run), run.manifest.task)


def _read(folder: Path) -> list[Submission]:
    path = folder / SUBMISSIONS
    if not path.exists():
        return []
    try:
        stored = read_json(path)
        check_format(path, stored.get("format"), _FORMAT)
        return [Submission.model_validate(entry) for entry in stored["submissions"]]
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        reason = str(error).splitlines()[0]
        raise ClefkitError(f"{path} cannot be read ({reason}). Mend or delete it.") from error


def _write(run: Run, submissions: Sequence[Submission]) -> None:
    entries = [entry.model_dump(mode="json") for entry in submissions]
    write_json(run.folder / SUBMISSIONS, {"format": _FORMAT, "submissions": entries})


def _new(upload: str) -> Submission:
    now = datetime.now(UTC)
    return Submission(upload_sha256=upload, submission_id=None, scores={}, recorded=now)


def _to_update(
    submissions: list[Submission], submission_id: str | None, upload: str
) -> Submission | None:
    same_id = [
        entry for entry in submissions if submission_id and entry.submission_id == submission_id
    ]
    of_upload = [entry for entry in submissions if entry.upload_sha256 == upload]
    unclaimed = [entry for entry in of_upload if not (submission_id and entry.submission_id)]
    return next(reversed(same_id or unclaimed), None)


def _with_id(submissions: Sequence[Submission], submission_id: str, run: Run) -> Submission:
    by_id = {entry.submission_id: entry for entry in submissions if entry.submission_id}
    if (wanted := str(submission_id).strip()) not in by_id:
        hint = did_you_mean(wanted, by_id)
        raise ClefkitError(f"The run '{run.name}' has no submission '{wanted}'. {hint}")
    return by_id[wanted]


def _refuse_if_taken(submission_id: str, run: Run, reporter: Reporter) -> None:
    for folder in sorted({*run_folders(run.root), *run_folders(run.folder.parent)}):
        try:
            theirs = _read(folder)
        except ClefkitError as error:
            reporter.warn(f"The IDs of '{folder.name}' were not checked. {error}")
            continue
        if any(entry.submission_id == submission_id for entry in theirs):
            raise TakenIdError(submission_id, folder)


def _checked_request(
    submission_id: str | None, scores: Mapping[str, float], note: str | None, replaces: str | None
) -> str | None:
    """Refuse a request that no run could meet, and return the ID without surrounding space."""
    if submission_id is None and replaces is not None:
        raise UsageError(f"Give the ID that replaces {replaces} as --submission-id.")
    if submission_id is None and not scores and note is None:
        raise UsageError("There is nothing to record. Give --submission-id, --score or a note.")
    submission_id = None if submission_id is None else str(submission_id).strip()
    for text in [*scores, *([] if submission_id is None else [submission_id])]:
        if not text or not text.isprintable():
            raise UsageError(f"{text!r} cannot be a submission's ID or the name of a score.")
    return submission_id
