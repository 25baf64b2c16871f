"""`clefkit run export` and `clefkit run import`."""

from pathlib import Path
from typing import Annotated

from rich.filesize import decimal
from typer import Argument, Option

import clefkit
from clefkit.cli.options import AsJson, RunName, Runs
from clefkit.cli.terminal import TerminalReporter, handling_errors, print_json, say, short_path


def export_run(
    run: RunName,
    out: Annotated[Path, Option(metavar="FILE.zip", help="The zip to write.")],
    runs: Runs = None,
    as_json: AsJson = False,
) -> None:
    """Write one zip with a run's models, and those of the runs that it uses.

    It says if the zip holds training captions.
    """
    with handling_errors(as_json):
        done = clefkit.export_run(run, out, runs=runs, reporter=TerminalReporter())
    if as_json:
        print_json(vars(done) | {"contents": done.contents.model_dump()})
    else:
        say(f"Wrote {done.file} ({decimal(done.size)}): {_listed(done.runs[-1], done.runs)}")


def import_run(
    file: Annotated[Path, Argument(metavar="FILE.zip", help="A zip from `run export`.")],
    name: Annotated[
        str | None, Option("--name", metavar="NAME", help="The run's name. Default: as exported.")
    ] = None,
    runs: Runs = None,
    as_json: AsJson = False,
) -> None:
    """Add an exported run to the folder of runs. It then predicts without its data."""
    with handling_errors(as_json):
        done = clefkit.import_run(file, name=name, runs=runs, reporter=TerminalReporter())
    run = done.run
    if as_json:
        facts = {"added": done.added, "contents": done.contents.model_dump()}
        print_json({"name": run.name, "folder": run.folder} | facts)
    elif run.name in done.added:
        say(f"Imported {_listed(str(short_path(run.folder)), done.added)}")
    else:
        restored = f" Added what it uses: {', '.join(done.added)}" if done.added else ""
        say(f"{short_path(run.folder)} is already this run.{restored}")


def _listed(main: str, runs: list[str]) -> str:
    """The main run is the last."""
    return f"{main}, with {', '.join(runs[:-1])}" if runs[:-1] else main
