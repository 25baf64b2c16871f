"""`clefkit compare`."""

from dataclasses import asdict
from enum import StrEnum
from typing import Annotated

from typer import Option, echo

import clefkit
from clefkit.analysis.comparison import tables
from clefkit.analysis.comparison.results import RESAMPLES, Comparison
from clefkit.cli import options
from clefkit.cli.terminal import TerminalReporter, print_json, print_table, say, working
from clefkit.errors import UsageError


class Format(StrEnum):
    TABLE = "table"
    MARKDOWN = "markdown"
    LATEX = "latex"
    CSV = "csv"


def compare(
    systems: options.RunsOrFiles,
    form: Annotated[Format, Option("--format", help="How to print the table.")] = Format.TABLE,
    gold: options.Gold = None,
    manual_gold: options.ManualGold = None,
    data: options.Data = None,
    track: options.ScoredTrack = None,
    edition: options.Year = None,
    metric: options.ComparedMetrics = None,
    resamples: options.Resamples = RESAMPLES,
    seed: options.Seed = 0,
    encoding: options.Encoding = None,
    column: options.Column = None,
    runs: options.Runs = None,
    as_json: options.AsJson = False,
) -> None:
    """Compare runs or files, with bootstrap intervals and paired tests against the first."""
    reporter = TerminalReporter()
    with working(as_json):
        if as_json and form is not Format.TABLE:
            raise UsageError("Give --format or --json, but not both.")
        result = clefkit.compare(
            systems,
            gold=gold,
            manual_gold=manual_gold,
            data=data,
            track=track,
            edition=edition,
            metrics=metric or (),
            resamples=resamples,
            seed=seed,
            encoding=encoding,
            column=column,
            runs=runs,
            reporter=reporter,
        )
    for name, reason in result.unavailable.items():
        reporter.note(f"{name} is unavailable. {reason}")
    if as_json:
        print_json(asdict(result))
    elif form is Format.TABLE:
        _print(result)
    else:
        echo(tables.render(result, form), nl=False)


def _print(result: Comparison) -> None:
    for metric in result.signatures:
        print_table([metric, *tables.HEADINGS], (row.cells for row in tables.rows(result, metric)))
        say()
    if tracks := result.systems[0].tracks:
        columns = [(name, track) for name in result.signatures for track in tracks]
        print_table(
            ["system", *(f"{track} {name}" for name, track in columns)],
            (
                [one.name, *(one.tracks[track].get(name, "") for name, track in columns)]
                for one in result.systems
            ),
        )
        say("\nFor intervals and tests on one track, pass --track.\n")
    for note in tables.notes(result):
        say(note)
