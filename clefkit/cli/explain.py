"""`clefkit explain`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import clefkit
from clefkit.analysis.explaining.results import NEIGHBOURS
from clefkit.api.limits import SHOWN_NEIGHBOURS
from clefkit.cli import options
from clefkit.cli.analysis import print_left_out
from clefkit.cli.terminal import TerminalReporter, handling_errors, print_json, say
from clefkit.data.discovery.names import TrackChoice


def explain(
    run: options.RunName,
    images: Annotated[
        list[str],
        Argument(
            metavar="IMAGE_OR_ID...", help="Images, folders of them, or IDs in the run's data."
        ),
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
    print_left_out(result.left_out)
    if any(image.fit == "first" for image in result.images):
        say("Images of tune and valid are explained with the first fit, which gave the scores.")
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


def _without_arrays(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    return {name: value for name, value in fields if name != "values"}
