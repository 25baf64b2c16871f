"""`clefkit paper`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import clefkit
from clefkit.cli import options
from clefkit.cli.analysis import print_left_out
from clefkit.cli.terminal import TerminalReporter, handling_errors, print_json, say


def paper(
    systems: Annotated[
        list[str], Argument(metavar="RUN...", help="The runs' names or folders, of either task.")
    ],
    out: Annotated[Path, Option(metavar="FOLDER", help="The folder to write.")],
    data: Annotated[
        Path | None, Option(metavar="DIR", help="The runs' data folder, if it has moved.")
    ] = None,
    runs: options.Runs = None,
    as_json: options.AsJson = False,
) -> None:
    """Write LaTeX and BibTeX for your working notes.

    The folder gets the runs' scores, data, options, figures, descriptions, outside models and
    references. Files that you have edited there are kept.
    """
    with handling_errors(as_json):
        result = clefkit.paper(systems, out=out, data=data, runs=runs, reporter=TerminalReporter())
    if as_json:
        print_json(asdict(result) | {"kept": {str(own): new for own, new in result.kept.items()}})
        return
    print_left_out(result.left_out)
    for own, new in result.kept.items():
        say(f"Kept {own}." + (f" The new version is {new}." if new else ""))
    say(f"Paper: {result.files[0]}", "bold")
    say("In its folder, run: pdflatex main && bibtex main && pdflatex main && pdflatex main")
