"""`clefkit run build`."""

from functools import partial
from typing import TYPE_CHECKING, Annotated

from typer import Option

import clefkit
from clefkit.cli.options import AsJson, Data, Devices, Encoding, Runs, SkipBadImages, Track, Year
from clefkit.cli.recipe import (
    Assignments,
    Captioners,
    Ensemble,
    ExtraTrain,
    Members,
    Post,
    RecipeName,
    Taggers,
    compose,
)
from clefkit.cli.runs import print_results, run_as_json
from clefkit.cli.terminal import TerminalReporter, print_json, say, short, working
from clefkit.distributed.torchrun import is_main_process

if TYPE_CHECKING:
    from clefkit.pipeline.build import Preview


def build(
    taggers: Taggers = None,
    captioners: Captioners = None,
    recipe: RecipeName = None,
    ensemble: Ensemble = None,
    members: Members = None,
    post: Post = None,
    settings: Assignments = None,
    data: Data = None,
    track: Track = None,
    extra_train: ExtraTrain = None,
    encoding: Encoding = None,
    edition: Year = None,
    name: Annotated[
        str | None, Option("--name", metavar="NAME", help="The run's name; else one is made.")
    ] = None,
    runs: Runs = None,
    skip_bad_images: SkipBadImages = False,
    devices: Devices = 1,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Check the recipe and data, and show the plan.")
    ] = False,
    force: Annotated[bool, Option("--force", help="Replace another run of this name.")] = False,
    refit: Annotated[
        bool, Option("--refit", help="Train every stage again. Other runs keep their models.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Train, score and write a validated submission.

    A SPEC is NAME or NAME:key=value,key=value; see `clefkit plugins list`. A member may also be
    @RUN or @FILE.csv. With no data, the built-in synthetic sample is used. Repeat an interrupted
    command to go on.
    """
    with working(as_json):
        planned, overrides = compose(
            recipe,
            settings,
            taggers=taggers,
            captioners=captioners,
            ensemble=ensemble,
            members=members,
            post=post,
            data=data,
            track=track,
            extra_train=extra_train,
            encoding=encoding,
            edition=edition,
            skip_bad_images=skip_bad_images,
        )
        call = clefkit.preview_run if dry_run else partial(clefkit.build_run, devices=devices)
        result = call(
            planned,
            name=name,
            runs=runs,
            overrides=overrides,
            force=force,
            refit=refit,
            reporter=TerminalReporter(),
        )
    if not is_main_process():
        return
    if not isinstance(result, clefkit.Run):
        _print_preview(result, as_json)
    elif as_json:
        print_json(run_as_json(result))
    else:
        say()
        print_results(result)


def _print_preview(preview: "Preview", as_json: bool) -> None:
    if as_json:
        print_json(vars(preview) | {"recipe": preview.recipe.model_dump(mode="json")})
        return
    say(preview.recipe.to_toml())
    say("Images: " + ", ".join(f"{size:,} {split}" for split, size in preview.sizes.items()))
    for label, fitted in preview.fitted.items():
        state = "already fitted" if fitted else "would be trained"
        shared = preview.shares.get(label)
        say(f"{label}: {f'uses the model of {shared}' if shared else state}")
    say(f"The run would go to {short(preview.folder)}")
    if not preview.sizes["test"]:
        say("It would have no submission: no test images were found.", "bold yellow")
