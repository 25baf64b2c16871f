"""`clefkit report`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Option

import clefkit
from clefkit.analysis.comparison.results import RESAMPLES
from clefkit.cli import options
from clefkit.cli.terminal import TerminalReporter, handling_errors, print_json, say, say_left_out


def report(
    systems: options.RunsOrFiles,
    out: Annotated[Path, Option(metavar="FILE.html", help="The page to write.")],
    figures: Annotated[
        Path | None, Option(metavar="DIR", help="Also save each figure here, as a PDF.")
    ] = None,
    concept_table: Annotated[
        Path | None,
        Option(metavar="FILE.csv", help="Also save each concept's precision, recall and counts."),
    ] = None,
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
    """Write one HTML page of scores, curves, misses and examples."""
    with handling_errors(as_json):
        result = clefkit.report(
            systems,
            out=out,
            figures=figures,
            concept_table=concept_table,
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
            reporter=TerminalReporter(),
        )
    if as_json:
        print_json(asdict(result))
        return
    say_left_out(result.left_out)
    if figures:
        say(f"Figures: {len(result.figures)} in {figures}")
    if concept_table:
        say(f"Concepts: {result.concept_table}")
    say(f"Report: {result.file}", "bold")
