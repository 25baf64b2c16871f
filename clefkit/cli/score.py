"""`clefkit score`."""

from pathlib import Path
from typing import Annotated

from typer import Exit, Option

import clefkit
from clefkit.cli import options
from clefkit.cli.terminal import TerminalReporter, handling_errors, print_json, print_table, say

_JSON_KEYS = ("task", "edition", "images", "scores", "tracks", "unavailable", "signatures")


def score(
    file: options.FileOrRun,
    gold: options.Gold = None,
    manual_gold: options.ManualGold = None,
    data: options.Data = None,
    track: options.ScoredTrack = None,
    edition: options.Year = None,
    metric: Annotated[
        list[str] | None,
        options.repeatable("--metric", "SPEC", "A metric, in place of the edition's."),
    ] = None,
    per_image: Annotated[
        Path | None, Option(metavar="FILE", help="Write each image's scores to this CSV file.")
    ] = None,
    encoding: options.Encoding = None,
    column: options.Column = None,
    runs: options.Runs = None,
    as_json: options.AsJson = False,
) -> None:
    """Score predictions with the official metrics.

    A SPEC is NAME or NAME:key=value,key=value; see `clefkit plugins list`.
    """
    with handling_errors(as_json):
        result = clefkit.score(
            file,
            gold=gold,
            manual_gold=manual_gold,
            data=data,
            track=track,
            edition=edition,
            metrics=metric or (),
            per_image=per_image,
            encoding=encoding,
            column=column,
            runs=runs,
            reporter=TerminalReporter(),
        )
    if as_json:
        print_json({key: getattr(result, key) for key in _JSON_KEYS})
    else:
        _print(result)
    raise Exit(0 if result.scores else 1)


def _print(result: "clefkit.Scores") -> None:
    say(f"{result.images:,} images, {result.task}, edition {result.edition}\n")
    if result.scores:
        columns = {"score": result.scores, **result.tracks}
        print_table(
            ["metric", *columns, "signature"],
            (
                [name, *(one.get(name, "") for one in columns.values()), result.signatures[name]]
                for name in result.scores
            ),
        )
    if result.unavailable:
        say("\nUnavailable:", "bold")
    for name, reason in result.unavailable.items():
        say(f"  - {name}: {reason}")
