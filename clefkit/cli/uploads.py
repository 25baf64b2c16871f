"""`clefkit run record` and `run uploads`: what the platform said about each upload."""

import shlex
import shutil
import sys
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Annotated

from typer import Option, echo

import clefkit
from clefkit.analysis.score_table import ScoreTable
from clefkit.cli import options
from clefkit.cli.terminal import (
    TerminalReporter,
    handling_errors,
    print_json,
    print_table,
    say,
)
from clefkit.errors import ClefkitError, UsageError
from clefkit.loader.spec import parse_assignments
from clefkit.output import one_line, short_path
from clefkit.store.submissions import TakenIdError
from clefkit.store.sweeps import describe_options

_NARROWEST_TEXT = 10


def record(
    run: options.RunName,
    submission_id: Annotated[
        str | None, Option(metavar="ID", help="The ID that the platform gave the upload.")
    ] = None,
    score: Annotated[
        list[str] | None, options.repeatable("--score", "NAME=VALUE", "An official score.")
    ] = None,
    note: Annotated[
        str | None, Option(metavar="TEXT", help="What you want to remember of the upload.")
    ] = None,
    replaces: Annotated[
        str | None, Option(metavar="ID", help="A mistyped ID, which --submission-id corrects.")
    ] = None,
    forget: Annotated[
        str | None, Option(metavar="ID", help="Remove this submission from the run's records.")
    ] = None,
    runs: options.Runs = None,
    as_json: options.AsJson = False,
) -> None:
    """Record the submission ID and official scores of a run's upload.

    They go into the run's submissions.json. Without --submission-id, it updates the latest record
    of the run's present upload. An ID that another run has is refused.

    A score's name is one of the edition's metrics or aggregates. Case, punctuation and the words
    "score" and "average" are ignored, so ROUGE-1, F1-Score and "Relevance Average" work, as do "F1
    secondary" and "UMLS Concept F1". A value outside the metric's range is refused.
    """
    with handling_errors(as_json):
        if forget is not None and (submission_id, score or None, note, replaces) != (None,) * 4:
            raise UsageError("Give --forget by itself.")
        try:
            submission = (
                clefkit.forget_submission(run, forget, runs=runs)
                if forget is not None
                else clefkit.record_submission(
                    run,
                    submission_id=submission_id,
                    scores=parse_assignments(score or []),
                    note=note,
                    replaces=replaces,
                    runs=runs,
                    reporter=TerminalReporter(),
                )
            )
        except TakenIdError as error:
            words = [str(short_path(error.folder)), "--forget", error.submission_id]
            raise ClefkitError(
                f"{error} If that record is wrong, run: clefkit run record {shlex.join(words)}"
            ) from None
    if as_json:
        print_json(submission.model_dump(mode="json"))
        return
    print_submissions([submission])
    if forget is not None:
        say("This record has been removed.")


def uploads(
    form: options.Format = "table",
    runs: options.Runs = None,
    as_json: options.AsJson = False,
) -> None:
    """List the recorded uploads, with their tune, valid and leaderboard scores."""
    reporter = TerminalReporter()
    with handling_errors(as_json):
        options.check_one_format(form, as_json)
        result = clefkit.list_uploads(runs=runs, reporter=reporter)
    if as_json:
        listed = [asdict(sent) | {"recorded": sent.recorded.isoformat()} for sent in result.uploads]
        print_json({"uploads": listed, "counts": result.counts})
        return
    if not result.uploads:
        reporter.note("No upload is recorded. Try: clefkit run record RUN --submission-id ID")
    if form != "table":
        echo(result.render(form), nl=False)
        return
    for _, caption, table in result.tables():
        say(caption, "bold")
        _print_scores(table)


def _print_scores(table: ScoreTable) -> None:
    """Print a table, in several blocks if the terminal is too narrow for its scores."""
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else sys.maxsize
    for texts, columns in table.blocks(width, _NARROWEST_TEXT):
        headings = [f"{column.split}\n{column.metric}" for column in columns]
        cells = replace(table, columns=columns).cells
        rows = ([*row[:texts], *row[len(table.text_headings) :]] for row in cells)
        print_table([*table.text_headings[:texts], *headings], rows)
        say()


def print_submissions(
    now: Sequence["clefkit.Submission"], earlier: Sequence["clefkit.Submission"] = ()
) -> None:
    for submission in [*now, *earlier]:
        stale = (
            "" if submission in now else f", of an earlier upload ({submission.upload_sha256[:12]})"
        )
        scores = describe_options(submission.scores) or "no official score yet"
        note = f" ({one_line(submission.note)})" if submission.note else ""
        say(f"Submission {submission.submission_id or 'with no ID'}{stale}: {scores}{note}")
