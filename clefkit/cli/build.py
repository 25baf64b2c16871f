"""`clefkit run build`."""

from functools import partial
from typing import Annotated, Any

from typer import Option

import clefkit
from clefkit.cli import options
from clefkit.cli.runs import print_results, run_as_json
from clefkit.cli.terminal import TerminalReporter, handling_errors, print_json, say, short_path
from clefkit.distributed.torchrun import is_main_process
from clefkit.errors import UsageError
from clefkit.spec import parse_assignments


def build(
    taggers: options.Taggers = None,
    captioners: options.Captioners = None,
    recipe: options.RecipeName = None,
    ensemble: options.Ensemble = None,
    members: options.Members = None,
    post: options.Post = None,
    settings: options.Settings = None,
    data: options.Data = None,
    track: options.Track = None,
    extra_train: options.ExtraTrain = None,
    encoding: options.Encoding = None,
    edition: options.Year = None,
    name: Annotated[
        str | None, Option("--name", metavar="NAME", help="The run's name. Default: generated.")
    ] = None,
    runs: options.Runs = None,
    skip_bad_images: options.SkipBadImages = False,
    devices: options.Devices = 1,
    log_to: options.LogTo = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Check the recipe and data, and show the plan.")
    ] = False,
    force: Annotated[bool, Option("--force", help="Replace another run of this name.")] = False,
    refit: Annotated[
        bool, Option("--refit", help="Train every stage again. Other runs keep their models.")
    ] = False,
    as_json: options.AsJson = False,
) -> None:
    """Train, score and write a validated submission.

    A SPEC is NAME or NAME:key=value,key=value; see `clefkit plugins list`. A tagger or captioner
    may also be @RUN or @FILE.csv. With no data, the built-in synthetic sample is used. Repeat an
    interrupted command to resume.
    """
    with handling_errors(as_json):
        planned, overrides = recipe_from_flags(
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
        if dry_run:
            check_trackers(log_to)
        build_run = partial(clefkit.build_run, devices=devices, log_to=log_to or ())
        call = clefkit.preview_run if dry_run else build_run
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


def check_trackers(log_to: list[str] | None) -> None:
    """For a dry run, which takes no trackers. A build checks them itself."""
    from clefkit.pipeline.tracking.trackers import checked_trackers  # Too slow for --help.

    checked_trackers(log_to or ())


def recipe_from_flags(
    source: str | None, settings: list[str] | None, **flags: Any
) -> tuple["clefkit.Recipe", dict[str, Any]]:
    """Return the recipe with the flags applied, and the `--set` values that override its file."""
    if source and (flags["taggers"] or flags["captioners"]):
        raise UsageError("Give --recipe, or --tagger or --captioner, but not both.")
    assigned = parse_assignments(settings or [])
    base = clefkit.Recipe.load(source) if source else clefkit.Recipe(settings=assigned)
    stated = {key: value for key, value in flags.items() if value}
    return base.model_copy(update=stated), assigned if source else {}


def _print_preview(preview: "clefkit.Preview", as_json: bool) -> None:
    if as_json:
        print_json(vars(preview) | {"recipe": preview.recipe.model_dump(mode="json")})
        return
    say(preview.recipe.to_toml())
    say("Images: " + ", ".join(f"{size:,} {split}" for split, size in preview.sizes.items()))
    for label, fitted in preview.fitted.items():
        state = "already fitted" if fitted else "would be trained"
        shared = preview.shares.get(label)
        say(f"{label}: {f'uses the model of {shared}' if shared else state}")
    for url, count in preview.requests.items():
        say(f"It would send {count:,} requests to {url}, less any whose replies are stored.")
    say(f"The run would go to {short_path(preview.folder)}")
    if not preview.sizes["test"]:
        say("It would have no submission: no test images were found.", "bold yellow")
