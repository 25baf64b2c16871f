"""`clefkit compare`, `clefkit report` and `clefkit explain`."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option, echo

import clefkit
from clefkit.analysis.comparison.results import Comparison, table_headings, table_notes, table_rows
from clefkit.analysis.explaining.results import NEIGHBOURS
from clefkit.api.limits import SHOWN_NEIGHBOURS
from clefkit.cli import options
from clefkit.cli.terminal import TerminalReporter, handling_errors, print_json, print_table, say
from clefkit.data.discovery.names import TrackChoice
from clefkit.errors import UsageError

Format = Literal["table", "markdown", "latex", "csv"]


def compare(
    systems: options.RunsOrFiles,
    form: Annotated[Format, Option("--format", help="How to print the table.")] = "table",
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
        if as_json and form != "table":
            raise UsageError("Give --format or --json, but not both.")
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
    *,
    scoring: options.ComparisonFlags,
    as_json: options.AsJson = False,
) -> None:
    """Write one HTML page of scores, curves, misses and examples."""
    with handling_errors(as_json):
        result = clefkit.report(
            systems,
            out=out,
            figures=figures,
            concept_table=concept_table,
            **scoring.arguments(),
            reporter=TerminalReporter(),
        )
    if as_json:
        print_json(asdict(result))
        return
    _print_left_out(result.left_out)
    if figures:
        say(f"Figures: {len(result.figures)} in {figures}")
    if concept_table:
        say(f"Concepts: {result.concept_table}")
    say(f"Report: {result.file}", "bold")


def explain(
    run: options.RunName,
    images: Annotated[
        list[Path], Argument(metavar="IMAGE_OR_FOLDER...", help="Images, or folders of them.")
    ],
    out: Annotated[Path, Option(metavar="FILE.html", help="The page to write.")],
    concept: Annotated[
        list[str] | None,
        options.repeatable("--concept", "CUI", "Explain this concept even if it is not predicted."),
    ] = None,
    maps: Annotated[
        Path | None, Option(metavar="FILE.npz", help="Also save the heat maps as arrays.")
    ] = None,
    boxes: Annotated[
        Path | None, Option(metavar="FILE.csv", help="Also save the boxes and their faithfulness.")
    ] = None,
    figures: Annotated[
        Path | None, Option(metavar="DIR", help="Also save a PDF and a PNG of each image here.")
    ] = None,
    neighbours: Annotated[
        int, options.number(SHOWN_NEIGHBOURS, "How many similar training images to show.")
    ] = NEIGHBOURS,
    with_maps: Annotated[
        bool | None,
        Option(
            "--heat-maps/--no-heat-maps",
            help="Heat maps take dozens of predictions. Default: made unless a server gives those.",
        ),
    ] = None,
    data: Annotated[
        Path | None, Option(metavar="DIR", help="The run's data folder, if it has moved.")
    ] = None,
    track: Annotated[TrackChoice | None, Option(help="Explain only this track's images.")] = None,
    skip_bad_images: Annotated[
        bool, Option("--skip-bad-images", help="Leave out the images that cannot be decoded.")
    ] = False,
    runs: options.Runs = None,
    as_json: options.AsJson = False,
) -> None:
    """Write one HTML page of a run's reasons: heat maps, confidence and similar images."""
    with handling_errors(as_json):
        result = clefkit.explain(
            run,
            images,
            out=out,
            concepts=concept or (),
            maps=maps,
            boxes=boxes,
            figures=figures,
            neighbours=neighbours,
            heat_maps=with_maps,
            data=data,
            track=track,
            skip_bad_images=skip_bad_images,
            runs=runs,
            reporter=TerminalReporter(),
        )
    if as_json:
        print_json(asdict(result, dict_factory=_without_arrays))
        return
    _print_left_out(result.left_out)
    heat_maps = [concept.heat_map for image in result.images for concept in image.concepts]
    heat_maps += [phrase.heat_map for image in result.images for phrase in image.phrases]
    if made := list(filter(None, heat_maps)):
        tests = [heat_map.faithfulness for heat_map in made]
        passed = sum(test.better_than_chance for test in tests if test)
        say(f"Heat maps: {len(made):,}, of which {passed:,} do better than chance.")
    for title, path in {"Figures": figures, "Maps": result.maps, "Boxes": result.boxes}.items():
        if path:
            say(f"{title}: {path}")
    say(f"Explanation: {result.file}", "bold")


def _print_left_out(reasons: Mapping[str, str]) -> None:
    """List the parts that a page lacks."""
    if reasons:
        say("Left out:", "bold")
    for part, reason in reasons.items():
        say(f"  - {part}: {reason}")


def _without_arrays(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    return {name: value for name, value in fields if name != "values"}
