"""`clefkit compare`."""

from dataclasses import asdict
from typing import Annotated, Literal

from typer import Option, echo

import clefkit
from clefkit.analysis.comparison.results import (
    RESAMPLES,
    Comparison,
    table_headings,
    table_notes,
    table_rows,
)
from clefkit.cli import options
from clefkit.cli.terminal import TerminalReporter, handling_errors, print_json, print_table, say
from clefkit.errors import UsageError

Format = Literal["table", "markdown", "latex", "csv"]


def compare(
    systems: options.RunsOrFiles,
    form: Annotated[Format, Option("--format", help="How to print the table.")] = "table",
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
    """Compare runs, files or sweeps with the first one.

    Gives each score's bootstrap interval, and a paired test of each difference. Each point of a
    sweep is shown as its mean and standard deviation over seeds.
    """
    reporter = TerminalReporter()
    with handling_errors(as_json):
        if as_json and form != "table":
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
    elif form == "table":
        _print(result)
    else:
        echo(result.render(form), nl=False)


def _print(result: Comparison) -> None:
    for metric, rows in table_rows(result).items():
        print_table([metric, *table_headings(result)], (row.cells for row in rows))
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
    for note in table_notes(result):
        say(note)
