"""`clefkit validate`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

import clefkit
from clefkit.cli import options
from clefkit.cli.terminal import TerminalReporter, handling_errors, print_json, say, short_path
from clefkit.data.tables.findings import Severity

_HEADINGS = {
    Severity.REJECTED: ("The upload would be rejected or misread:", "bold red"),
    Severity.CRASH: ("The official scorer would crash:", "bold red"),
    Severity.DOUBT: ("This looks wrong:", "bold yellow"),
}


def validate(
    file: options.FileOrRun,
    ids: Annotated[
        Path | None,
        Option(metavar="FILE_OR_DIR", help="The expected IDs: a table, images or a data folder."),
    ] = None,
    track: options.ScoredTrack = None,
    edition: options.Year = None,
    fix: Annotated[
        Path | None,
        Option(metavar="OUT", help="Write a repaired CSV file or zip, in the edition's format."),
    ] = None,
    encoding: options.Encoding = None,
    column: options.Column = None,
    runs: options.Runs = None,
    as_json: options.AsJson = False,
) -> None:
    """Check a submission's format and IDs, and list every fault."""
    with handling_errors(as_json):
        result = clefkit.validate(
            file,
            ids=ids,
            track=track,
            edition=edition,
            fix=fix,
            encoding=encoding,
            column=column,
            runs=runs,
            reporter=TerminalReporter(),
        )
    if as_json:
        print_json(_as_json(result))
    else:
        _print(result, fix)
    raise typer.Exit(0 if result.valid else 1)


def _print(result: "clefkit.Validation", fix: Path | None) -> None:
    if result.written:
        ending = ", with these repaired:" if result.repaired else "; nothing to repair."
        say(f"Wrote {fix}{ending}")
        for finding in result.repaired:
            say(f"  - {finding}")
    for severity, (heading, style) in _HEADINGS.items():
        if findings := [one for one in result.findings if one.cause.severity is severity]:
            say(heading, style)
            for finding in findings:
                say(f"  - {finding}")
    for what in result.unchecked:
        say(f"Not checked: {what}")
    if fix and not result.written:
        say(f"Nothing was written to {fix}: a repair would have to guess.")
    elif not result.valid and all(one.cause.repairable for one in result.findings):
        say("All of this can be repaired: pass --fix OUT.")
    split = f" for the {result.split} split" if result.split else ""
    if len(result.tracks) > 1:
        split += " in both tracks"
    verdict = "valid" if result.valid else "not valid"
    say(
        f"{short_path(result.file)} is {verdict}: {result.rows:,} rows of {result.task}{split}, "
        f"edition {result.edition}.",
        "bold",
    )


def _as_json(result: "clefkit.Validation") -> dict[str, Any]:
    listed = {
        key: [
            {
                "message": finding.cause.message,
                "severity": finding.cause.severity,
                "repairable": finding.cause.repairable,
                "places": [place._asdict() for place in finding.places],
            }
            for finding in findings
        ]
        for key, findings in (("findings", result.findings), ("repaired", result.repaired))
    }
    return {"valid": result.valid, **vars(result), **listed}
