"""`clefkit score` and `clefkit validate`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option

import clefkit
from clefkit.cli import options
from clefkit.cli.terminal import (
    TerminalReporter,
    handling_errors,
    print_json,
    print_table,
    say,
)
from clefkit.data.tables.findings import Severity
from clefkit.output import short_path

_JSON_KEYS = ("task", "edition", "images", "scores", "tracks", "unavailable", "signatures")

_HEADINGS = {
    Severity.REJECTED: ("The upload would be rejected or misread:", "bold red"),
    Severity.CRASH: ("The official scorer would crash:", "bold red"),
    Severity.DOUBT: ("This looks wrong:", "bold yellow"),
}


def score(
    file: options.FileOrRun,
    split: options.ScoredSplit = None,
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

    A SPEC is NAME or NAME:key=value,key=value; see `clefkit plugins list`. `--metric ranking`
    estimates the edition's ranking, with open stand-ins for the models that are not here.
    """
    with handling_errors(as_json):
        result = clefkit.score(
            file,
            split=split,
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
        parts = {"ranking": list(map(asdict, result.ranking))} if result.ranking else {}
        on_tune = {"on_tune": True} if result.on_tune else {}
        print_json({key: getattr(result, key) for key in _JSON_KEYS} | on_tune | parts)
    else:
        _print_scores(result)
    raise Exit(0 if result.scores else 1)


def _print_scores(result: "clefkit.Scores") -> None:
    images = "tune images" if result.on_tune else "images"
    say(f"{result.images:,} {images}, {result.task}, edition {result.edition}\n")
    if result.scores:
        columns = {"score": result.scores, **result.tracks}
        print_table(
            ["metric", *columns, "signature"],
            (
                [
                    name,
                    *(column.get(name, "") for column in columns.values()),
                    result.signatures[name],
                ]
                for name in result.scores
            ),
        )
    if result.ranking:
        _print_ranking(result.ranking)
    if result.unavailable:
        say("\nUnavailable:", "bold")
    for name, reason in result.unavailable.items():
        say(f"  - {name}: {reason}")


def _print_ranking(parts: "list[clefkit.RankingPart]") -> None:
    say("\nranking is an unofficial estimate: the weighted sum of these parts.\n")
    print_table(
        ["part", "weight", "score", "scored by"],
        (
            [part.name, part.weight, part.score, part.stand_in or "itself"]
            if part.weight
            else [part.name, "", "", "left out"]
            for part in parts
        ),
    )
    if absent := [part for part in parts if part.reason]:
        say("\nOfficial parts that were not used:", "bold")
    for part in absent:
        say(f"  - {part.name}: {part.reason}")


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
        print_json(_validation_as_json(result))
    else:
        _print_validation(result, fix)
    raise Exit(0 if result.valid else 1)


def _print_validation(result: "clefkit.Validation", fix: Path | None) -> None:
    if result.written:
        ending = ", with these repaired:" if result.repaired else "; nothing to repair."
        say(f"Wrote {fix}{ending}")
        for finding in result.repaired:
            say(f"  - {finding}")
    for severity, (heading, style) in _HEADINGS.items():
        findings = [finding for finding in result.findings if finding.cause.severity is severity]
        if findings:
            say(heading, style)
            for finding in findings:
                say(f"  - {finding}")
    for what in result.unchecked:
        say(f"Not checked: {what}")
    if fix and not result.written:
        say(f"Nothing was written to {fix}: a repair would have to guess.")
    elif not result.valid and all(finding.cause.repairable for finding in result.findings):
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


def _validation_as_json(result: "clefkit.Validation") -> dict[str, Any]:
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
