"""`clefkit score`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

import clefkit
from clefkit.cli.options import (
    AsJson,
    Column,
    Data,
    Encoding,
    Gold,
    ManualGold,
    Runs,
    ScoredTrack,
    Year,
)
from clefkit.cli.terminal import TerminalReporter, print_json, print_table, say, working

if TYPE_CHECKING:
    from clefkit.scoring.measure import Scores

_JSON_KEYS = ("task", "edition", "images", "scores", "tracks", "unavailable", "signatures")


def score(
    file: Annotated[Path, Argument(metavar="FILE_OR_RUN", help="A CSV file, a zip or a run.")],
    gold: Gold = None,
    manual_gold: ManualGold = None,
    data: Data = None,
    track: ScoredTrack = None,
    edition: Year = None,
    metric: Annotated[
        list[str] | None,
        Option(metavar="SPEC", help="A metric, instead of the edition's. Repeat for more."),
    ] = None,
    per_image: Annotated[
        Path | None, Option(metavar="FILE", help="Write each image's values to this CSV file.")
    ] = None,
    encoding: Encoding = None,
    column: Column = None,
    runs: Runs = None,
    as_json: AsJson = False,
) -> None:
    """Score predictions with the official metrics."""
    with working(as_json):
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


def _print(result: "Scores") -> None:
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
