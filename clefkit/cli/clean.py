"""`clefkit run clean`."""

import sys
from typing import Annotated

import typer
from rich.filesize import decimal
from typer import Option

import clefkit
from clefkit.cli.options import AsJson, Runs
from clefkit.cli.terminal import TerminalReporter, handling_errors, print_json, say, short_path


def clean(
    runs: Runs = None,
    unfinished: Annotated[
        bool, Option("--unfinished", help="Also delete the progress of interrupted builds.")
    ] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Only say how much it would free.")] = False,
    yes: Annotated[bool, Option("--yes", help="Do not ask for confirmation.")] = False,
    as_json: AsJson = False,
) -> None:
    """Delete the cached steps that no run uses.

    To free a run's steps too, delete its folder first.
    """
    reporter = TerminalReporter()

    def confirm(planned: "clefkit.Cleaning") -> bool:
        reporter.note(
            f"No run refers to {planned.steps:,} steps in {short_path(planned.cache)}, which take "
            f"{decimal(planned.size)}."
        )
        if planned.unfinished_size:
            reporter.note(
                f"Another {decimal(planned.unfinished_size)} lets interrupted builds resume. "
                "Pass --unfinished to free that too."
            )
        asks = planned.steps and sys.stdin.isatty() and not yes
        return not dry_run and (not asks or typer.confirm("Free them?", err=True))

    with handling_errors(as_json):
        result = clefkit.clean_runs(runs=runs, unfinished=unfinished, confirm=confirm)
    if as_json:
        print_json(vars(result))
    else:
        say(f"Freed {decimal(result.size)}." if result.done else "Nothing was removed.")
