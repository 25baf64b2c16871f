"""`submissions.json`: what the platform said about a run's uploads."""

import math
from collections.abc import Mapping
from datetime import UTC, datetime

from pydantic import BaseModel, ConfigDict

from clefkit.api import Reporter
from clefkit.api.limits import read_json
from clefkit.errors import ClefkitError, UsageError
from clefkit.store.files import check_format, write_json
from clefkit.store.keys import file_digest
from clefkit.store.runs import PathLike, Run, open_run

SUBMISSIONS = "submissions.json"
_FORMAT = 1


class Submission(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    upload_sha256: str
    """The upload that was submitted. A rebuild keeps this record, and may change the upload."""
    submission_id: str | None
    scores: dict[str, float]
    recorded: datetime


def record_submission(
    run: PathLike,
    *,
    submission_id: str | None = None,
    scores: Mapping[str, float] | None = None,
    runs: PathLike | None = None,
    reporter: Reporter | None = None,
) -> Submission:
    """Keep the platform's submission ID and official scores with the run's upload.

    A later call adds to the submission with that ID or, given no ID, to the upload's latest.
    """
    submission_id, scores = _checked(submission_id, scores or {})
    found = open_run(run, runs=runs)
    if found.upload is None:
        raise ClefkitError(f"The run '{found.name}' has no upload: its data had no test images.")
    upload = file_digest(found.upload)
    submissions = read_submissions(found)
    earlier = _to_update(submissions, submission_id, upload)
    submission = Submission(
        upload_sha256=earlier.upload_sha256 if earlier else upload,
        submission_id=submission_id or (earlier.submission_id if earlier else None),
        scores=(earlier.scores if earlier else {}) | scores,
        recorded=datetime.now(UTC),
    )
    kept = [*(other for other in submissions if other is not earlier), submission]
    write_json(
        found.folder / SUBMISSIONS,
        {"format": _FORMAT, "submissions": [entry.model_dump(mode="json") for entry in kept]},
    )
    if submission.upload_sha256 != upload:
        (reporter or Reporter()).warn(
            f"Submission {submission_id} is of an earlier upload of this run, and stays with that."
        )
    return submission


def read_submissions(run: Run) -> list[Submission]:
    path = run.folder / SUBMISSIONS
    if not path.exists():
        return []
    try:
        stored = read_json(path)
        check_format(path, stored.get("format"), _FORMAT)
        return [Submission.model_validate(entry) for entry in stored["submissions"]]
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        reason = str(error).splitlines()[0]
        raise ClefkitError(f"{path} cannot be read ({reason}). Mend or delete it.") from error


def _to_update(
    submissions: list[Submission], submission_id: str | None, upload: str
) -> Submission | None:
    same_id = [
        entry for entry in submissions if submission_id and entry.submission_id == submission_id
    ]
    of_upload = [entry for entry in submissions if entry.upload_sha256 == upload]
    unclaimed = [entry for entry in of_upload if not (submission_id and entry.submission_id)]
    return next(reversed(same_id or unclaimed), None)


def _checked(
    submission_id: str | None, scores: Mapping[str, float]
) -> tuple[str | None, dict[str, float]]:
    if submission_id is None and not scores:
        raise UsageError("There is nothing to record. Give --submission-id, --score or both.")
    submission_id = None if submission_id is None else str(submission_id).strip()
    for text in [*scores, *([] if submission_id is None else [submission_id])]:
        if not text or not text.isprintable():
            raise UsageError(f"{text!r} cannot be a submission's ID or the name of a score.")
    numbers = {}
    for name, value in scores.items():
        try:
            numbers[name] = float(value)
        except (TypeError, ValueError):
            numbers[name] = math.nan
        if not math.isfinite(numbers[name]):
            raise UsageError(f"The score {name}={value} is no number. Write it as {name}=0.57.")
    return submission_id, numbers
