"""The commands that act on runs: `clefkit run predict`, `trust`, `clean`, `export` and `import`."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.filesize import decimal
from typer import Argument, Option

import clefkit
from clefkit.cli import options
from clefkit.cli.terminal import TerminalReporter, handling_errors, print_json, say
from clefkit.data.discovery.names import TrackChoice
from clefkit.distributed.torchrun import is_main_process
from clefkit.output import short_path


def predict(
    run: options.RunName,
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
        options.repeatable(
            "--split", "NAME", "A split of the run's data: train, tune, valid or test."
        ),
    ] = None,
    track: Annotated[TrackChoice | None, Option(help="Predict only this track's images.")] = None,
    skip_bad_images: options.SkipBadImages = False,
    runs: options.Runs = None,
    devices: options.Devices = 1,
    as_json: options.AsJson = False,
) -> None:
    """Predict on new images with a finished run. Its fitted models need no network access."""
    with handling_errors(as_json):
        names: list[Any] = [name for listed in splits or () for name in listed.split(",")]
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


def trust(run: options.RunName, runs: options.Runs = None, as_json: options.AsJson = False) -> None:
    """Allow a run to execute the code, and send images to the servers, that it names.

    Its Python files, in its `code` folder, can do all that you can. Read them first.
    """
    from clefkit.pipeline.trusting import claims_within, trust_claims  # Too slow for --help.

    with handling_errors(as_json):
        claims = claims_within(clefkit.open_run(run, runs=runs))
        files = trust_claims(claims)
    servers = sorted({url for claim in claims for url in claim.servers})
    if as_json:
        print_json({"files": files, "servers": servers})
        return
    if files:
        say("\n  ".join(["Trusted, as they are now:", *(str(short_path(file)) for file in files)]))
    if servers:
        say("\n  ".join(["Trusted to get your images, and your key for that host:", *servers]))
    if not (files or servers):
        say("This run names no code and no server.")


def clean(
    runs: options.Runs = None,
    unfinished: Annotated[
        bool, Option("--unfinished", help="Also delete the progress of interrupted builds.")
    ] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Only say how much it would free.")] = False,
    yes: Annotated[bool, Option("--yes", help="Do not ask for confirmation.")] = False,
    as_json: options.AsJson = False,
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


def export_run(
    run: options.RunName,
    out: Annotated[Path, Option(metavar="FILE.zip", help="The zip to write.")],
    runs: options.Runs = None,
    as_json: options.AsJson = False,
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
    runs: options.Runs = None,
    as_json: options.AsJson = False,
) -> None:
    """Add an exported run to the folder of runs. It then predicts without its data."""
    with handling_errors(as_json):
        done = clefkit.import_run(file, name=name, runs=runs, reporter=TerminalReporter())
    run = done.run
    if as_json:
        facts = {
            "added": done.added,
            "restored": done.restored,
            "contents": done.contents.model_dump(),
        }
        print_json({"name": run.name, "folder": run.folder} | facts)
    elif run.name in done.added:
        say(f"Imported {_listed(str(short_path(run.folder)), done.added)}")
    else:
        added = f" Added what it uses: {', '.join(done.added)}" if done.added else ""
        say(f"{short_path(run.folder)} is already this run.{added}")
    if done.restored and not as_json:
        say(f"Restored the models of {', '.join(done.restored)}.")


def _listed(main: str, runs: list[str]) -> str:
    """Return the main run's name, followed by those that it uses. It is the last of `runs`."""
    return f"{main}, with {', '.join(runs[:-1])}" if runs[:-1] else main
