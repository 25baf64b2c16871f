"""`clefkit compare` and `clefkit report`."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Option, echo

import clefkit
from clefkit.analysis.comparison.results import Comparison, table_headings, table_notes, table_rows
from clefkit.cli import options
from clefkit.cli.terminal import TerminalReporter, handling_errors, print_json, print_table, say


def compare(
    systems: options.RunsOrFiles,
    form: options.Format = "table",
    *,
    scoring: options.ComparisonFlags,
    as_json: options.AsJson = False,
) -> None:
    """Compare runs, files or sweeps with the first one.

    Gives each score's bootstrap interval, and a paired test of each difference. Each point of a
    sweep is shown as its mean and standard deviation over seeds.
    """
    reporter = TerminalReporter()
    with handling_errors(as_json):
        options.check_one_format(form, as_json)
        result = clefkit.compare(systems, **scoring.arguments(), reporter=reporter)
    for name, reason in result.unavailable.items():
        reporter.note(f"{name} is unavailable. {reason}")
    if as_json:
        print_json(asdict(result))
    elif form == "table":
        _print_comparison(result)
    else:
        echo(result.render(form), nl=False)


def _print_comparison(result: Comparison) -> None:
    for metric, rows in table_rows(result).items():
        print_table([metric, *table_headings(result)], (row.cells for row in rows))
        say()
    if tracks := result.systems[0].tracks:
        columns = [(name, track) for name in result.signatures for track in tracks]
        print_table(
            ["system", *(f"{track} {name}" for name, track in columns)],
            (
                [system.name, *(system.tracks[track].get(name, "") for name, track in columns)]
                for system in result.systems
            ),
        )
        say("\nFor intervals and tests on one track, pass --track.\n")
    for note in table_notes(result):
        say(note)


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
    suspects: Annotated[
        Path | None,
        Option(metavar="FILE.csv", help="Also rank the training images by their labels' doubt."),
    ] = None,
    *,
    scoring: options.ComparisonFlags,
    as_json: options.AsJson = False,
) -> None:
    """Write one HTML page of where the score is lost, with every prediction to browse."""
    with handling_errors(as_json):
        result = clefkit.report(
            systems,
            out=out,
            figures=figures,
            concept_table=concept_table,
            suspects=suspects,
            **scoring.arguments(),
            reporter=TerminalReporter(),
        )
    if as_json:
        print_json(asdict(result))
        return
    for finding in result.findings:
        say(finding)
    print_left_out(result.left_out)
    if figures:
        say(f"Figures: {len(result.figures)} in {figures}")
    if concept_table:
        say(f"Concepts: {result.concept_table}")
    if suspects:
        say(f"Suspects: {result.suspects}")
    say(f"Report: {result.file}", "bold")


def print_left_out(reasons: Mapping[str, str]) -> None:
    """List the parts that a page lacks."""
    if reasons:
        say("Left out:", "bold")
    for part, reason in reasons.items():
        say(f"  - {part}: {reason}")
