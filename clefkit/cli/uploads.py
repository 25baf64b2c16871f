"""`clefkit run record`: what the platform said about an upload."""

from collections.abc import Sequence
from typing import Annotated

from typer import Option

import clefkit
from clefkit.cli import options
from clefkit.cli.terminal import (
    TerminalReporter,
    handling_errors,
    print_json,
    say,
)
from clefkit.loader.spec import parse_assignments
from clefkit.store.sweeps import describe_options


def record(
    run: options.RunName,
    submission_id: Annotated[
        str | None, Option(metavar="ID", help="The ID that the platform gave the upload.")
    ] = None,
    score: Annotated[
        list[str] | None, options.repeatable("--score", "NAME=VALUE", "An official score.")
    ] = None,
    runs: options.Runs = None,
    as_json: options.AsJson = False,
) -> None:
    """Record the submission ID and official scores of a run's upload."""
    with handling_errors(as_json):
        submission = clefkit.record_submission(
            run,
            submission_id=submission_id,
            scores=parse_assignments(score or []),
            runs=runs,
            reporter=TerminalReporter(),
        )
    if as_json:
        print_json(submission.model_dump(mode="json"))
    else:
        print_submissions([submission])


def print_submissions(
    now: Sequence["clefkit.Submission"], earlier: Sequence["clefkit.Submission"] = ()
) -> None:
    for submission in [*now, *earlier]:
        stale = (
            "" if submission in now else f", of an earlier upload ({submission.upload_sha256[:12]})"
        )
        scores = describe_options(submission.scores) or "no official score yet"
        say(f"Submission {submission.submission_id or 'with no ID'}{stale}: {scores}")
