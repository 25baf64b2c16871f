"""`clefkit run predict`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import clefkit
from clefkit.cli.options import AsJson, Devices, RunName, Runs, SkipBadImages
from clefkit.cli.terminal import TerminalReporter, handling_errors, print_json, say
from clefkit.data.discovery.names import TrackChoice
from clefkit.distributed.torchrun import is_main_process


def predict(
    run: RunName,
    images: Annotated[
        Path,
        Argument(
            metavar="IMAGES", help="A folder of images, or a zip or data folder with test images."
        ),
    ],
    out: Annotated[Path, Option(metavar="FILE", help="The CSV file or zip to write.")],
    track: Annotated[TrackChoice | None, Option(help="Predict only this track's images.")] = None,
    skip_bad_images: SkipBadImages = False,
    runs: Runs = None,
    devices: Devices = 1,
    as_json: AsJson = False,
) -> None:
    """Predict on new images with a finished run. Its fitted models need no network access."""
    with handling_errors(as_json):
        labels = clefkit.predict(
            run,
            images,
            out=out,
            track=track,
            skip_bad_images=skip_bad_images,
            runs=runs,
            devices=devices,
            reporter=TerminalReporter(),
        )
    if not is_main_process():
        return
    if as_json:
        print_json({"out": out, "images": len(labels)})
    else:
        say(f"Wrote {len(labels):,} rows to {out}")
