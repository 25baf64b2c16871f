"""`clefkit run predict`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import clefkit
from clefkit.cli.options import AsJson, Devices, RunName, Runs, SkipBadImages, repeatable
from clefkit.cli.terminal import TerminalReporter, handling_errors, print_json, say
from clefkit.data.discovery.names import TrackChoice
from clefkit.distributed.torchrun import is_main_process


def predict(
    run: RunName,
    images: Annotated[
        Path | None,
        Argument(
            metavar="[IMAGE_OR_FOLDER]",
            help="An image, a folder of images, or a zip or data folder with test images.",
        ),
    ] = None,
    out: Annotated[
        Path | None,
        Option(metavar="FILE", help="The CSV file or zip to write. Default: print the rows."),
    ] = None,
    scores: Annotated[
        Path | None, Option(metavar="FILE.npz", help="Write every concept's score to this file.")
    ] = None,
    splits: Annotated[
        list[str] | None,
        repeatable("--split", "NAME", "A split of the run's data: train, tune, valid or test."),
    ] = None,
    track: Annotated[TrackChoice | None, Option(help="Predict only this track's images.")] = None,
    skip_bad_images: SkipBadImages = False,
    runs: Runs = None,
    devices: Devices = 1,
    as_json: AsJson = False,
) -> None:
    """Predict on new images with a finished run. Its fitted models need no network access."""
    with handling_errors(as_json):
        names: list[Any] = [name for some in splits or () for name in some.split(",")]
        labels = clefkit.predict(
            run,
            images,
            split=names,
            out=out,
            scores=scores,
            track=track,
            skip_bad_images=skip_bad_images,
            runs=runs,
            devices=devices,
            reporter=TerminalReporter(),
        )
    if not is_main_process():
        return
    shown = {} if out or scores else labels
    if as_json:
        extra = {"scores": scores, "predictions": shown}
        print_json({"out": out, "images": len(labels)} | {k: v for k, v in extra.items() if v})
        return
    for key, label in shown.items():
        say(f"{key}  {label if isinstance(label, str) else ';'.join(label)}")
    if out:
        say(f"Wrote {len(labels):,} {'row' if len(labels) == 1 else 'rows'} to {out}")
    if scores:
        say(f"Wrote the scores to {scores}")
