"""`clefkit run build` and `clefkit run sweep`."""

import re
import shlex
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Annotated, Any, TypeVar

from typer import Exit, Option

import clefkit
from clefkit.api.limits import SEEDS
from clefkit.cli import options
from clefkit.cli.estimate import print_estimate
from clefkit.cli.runs import print_caveats, print_results, run_as_json
from clefkit.cli.terminal import (
    TerminalReporter,
    handling_errors,
    print_json,
    print_table,
    say,
)
from clefkit.distributed.torchrun import is_main_process
from clefkit.errors import ClefkitError, UsageError
from clefkit.loader.spec import format_value, parse_assignments
from clefkit.output import short_path
from clefkit.pipeline.recipe.recipe import to_toml
from clefkit.store.sweeps import Sweep, SweepPoint, SweepRun, describe_options, rankings_of

Built = TypeVar("Built")
Previewed = TypeVar("Previewed")

_VALUE_AFTER_COMMA = re.compile(r",((?:\[[^\[\]]*\]|[^,])*)")


def build(
    recipe: options.BuildRecipeFlags,
    *,
    name: Annotated[
        str | None, Option("--name", metavar="NAME", help="The run's name. Default: generated.")
    ] = None,
    job: options.JobFlags,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Check the recipe and data, and show the plan.")
    ] = False,
    download: Annotated[
        bool, Option("--download", help="In a dry run, fetch the models and estimate the time.")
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
        if download and not dry_run:
            raise UsageError("To fetch the models without training, add --dry-run to --download.")
        preview = partial(
            clefkit.preview_run, download=download, trial=not job.no_trial, devices=job.devices
        )
        call = _call(clefkit.build_run, preview, recipe, job, dry_run)
        result = call(name=name, force=force, refit=refit)
    if not is_main_process():
        return
    if not isinstance(result, clefkit.Run):
        _print_preview(result, as_json)
    elif as_json:
        print_json(run_as_json(result))
    else:
        say()
        print_results(result)


def _call(
    build: Callable[..., Built],
    preview: Callable[..., Previewed],
    flags: options.BuildRecipeFlags,
    job: options.JobFlags,
    dry_run: bool,
) -> Callable[..., Built | Previewed]:
    """Return `build`, or for a dry run `preview`, with the shared flags as its arguments."""
    recipe, overrides = flags.load(job.runs, skip_bad_images=job.skip_bad_images)
    shared = {"runs": job.runs, "overrides": overrides, "reporter": TerminalReporter()}
    if not dry_run:
        own = {"trial": not job.no_trial, "devices": job.devices, "log_to": job.log_to or ()}
        return partial(build, recipe, **own, **shared)
    from clefkit.pipeline.tracking import checked_trackers  # Too slow for --help.

    checked_trackers(job.log_to or ())  # A preview takes none. A build checks them itself.
    return partial(preview, recipe, **shared)


def _print_preview(preview: "clefkit.Preview", as_json: bool) -> None:
    if as_json:
        estimate = preview.estimate and asdict(preview.estimate)
        recipe = preview.recipe.model_dump(mode="json")
        print_json(vars(preview) | {"recipe": recipe, "estimate": estimate})
        return
    say(to_toml(preview.recipe))
    say("Images: " + ", ".join(f"{size:,} {split}" for split, size in preview.sizes.items()))
    for label, fitted in preview.fitted.items():
        state = "already fitted" if fitted else "would be trained"
        shared = preview.shares.get(label)
        say(f"{label}: {f'uses the model of {shared}' if shared else state}")
    for url, count in preview.requests.items():
        say(f"It would send {count:,} requests to {url}, less any whose replies are stored.")
    say(f"The run would go to {short_path(preview.folder)}")
    if preview.estimate:
        say()
        print_estimate(preview.estimate)
    else:
        say("For its time, disk and memory, add --download.")
    if not preview.sizes["test"]:
        say("It would have no submission: no test images were found.", "bold yellow")


def sweep(
    name: Annotated[
        str, Option("--name", metavar="NAME", help="The sweep's name, which starts its runs' too.")
    ],
    grid: Annotated[
        list[str] | None,
        options.repeatable("--grid", "KEY=V1,V2,...", "The values to try for a key of --set."),
    ] = None,
    seeds: Annotated[int, options.number(SEEDS, "Runs of each point of the grid.")] = 1,
    *,
    recipe: options.BuildRecipeFlags,
    job: options.JobFlags,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Check the grid and data, and list the runs.")
    ] = False,
    force: Annotated[
        bool, Option("--force", help="Replace other runs that have the names of these.")
    ] = False,
    refit: Annotated[bool, Option("--refit", help="Train every run again.")] = False,
    as_json: options.AsJson = False,
) -> None:
    """Build a grid of options times seeds, and rank it by tune.

    Put a value that has commas in brackets: --grid 'hidden=[1024,512],256'. The sweep goes on past
    a run that fails, and then exits with 1. Repeat the command to resume or widen it.
    """
    with handling_errors(as_json):
        call = _call(clefkit.build_sweep, clefkit.preview_sweep, recipe, job, dry_run)
        axes = {key: _grid_values(key, text) for key, text in parse_assignments(grid or []).items()}
        result = call(name=name, grid=axes, seeds=seeds, force=force, refit=refit)
    if as_json:
        print_json(_sweep_as_json(result))
    else:
        say()
        (_print_sweep_preview if dry_run else _print_sweep)(result)
        _print_failures(result, "would fail" if dry_run else "failed")
    if result.failures:
        raise Exit(1)


def _grid_values(key: str, text: str) -> list[str]:
    values = [value.strip() for value in _VALUE_AFTER_COMMA.findall(f",{text}")]
    if not all(values) or any(value.count("[") != value.count("]") for value in values):
        raise UsageError(
            f"--grid {key}={text} has an empty value or an unmatched bracket. Write it as "
            f"{key}=V1,V2, or for lists as '{key}=[V1,V2],[V3]'."
        )
    return [value[1:-1] if value[0] + value[-1] == "[]" else value for value in values]


def _print_sweep_preview(sweep: Sweep) -> None:
    print_table(
        ["run", "options", "state"],
        (
            [planned.name, point.label, _state(planned)]
            for point in sweep.points
            for planned in point.runs
        ),
    )
    pending = sum(_state(planned) == "pending" for planned in sweep.runs)
    say(f"\n{pending} of {len(sweep.runs)} runs would be built.")


def _print_sweep(sweep: Sweep) -> None:
    rankings = rankings_of(sweep)
    for ranked in rankings:
        if len(rankings) > 1:
            split = {f"split.{key}": value for key, value in ranked[0].tune_split.items()}
            say(describe_options(split), "bold")
        _print_points(ranked)
    if unranked := [point for point in sweep.points if point.finished and not point.tune]:
        say("Not ranked, as they have no tune score:", "bold")
        _print_points(unranked)
    if not (finished := [planned.run for planned in sweep.runs if planned.run]):
        return
    if any(len(point.finished) > 1 for point in sweep.points):
        say("Scores are the mean ± sample standard deviation over seeds.")
    if len(rankings) > 1:
        say("Each tune split is ranked by itself: scores on other images are not comparable.")
    print_caveats(finished)
    if best := sweep.best:
        _print_leaders(best, *_leaders(sweep))
    say(f"For a paper's table: clefkit compare {shlex.quote(str(short_path(sweep.folder)))}")


def _leaders(sweep: Sweep) -> tuple[list[SweepPoint], str]:
    """Return the leaders on tune, or else why they cannot be found."""
    try:
        return clefkit.sweep_leaders(sweep), ""
    except ClefkitError as error:
        return [], str(error)


def _print_leaders(best: SweepPoint, leaders: list[SweepPoint], why_untested: str) -> None:
    names, images = ", ".join(run.name for run in best.finished), best.finished[0].manifest.data
    if why_untested:
        say(f"Highest on tune: {names}", "bold")
        say(f"The margin was not tested. {why_untested}")
    elif leaders[1:]:
        seeds = " and these seeds" if best.finished[1:] else ""
        labels = "; ".join(point.label for point in leaders)
        say(f"Tune's {images.sizes['tune']:,} images{seeds} cannot separate: {labels}", "bold")
        say("Take the simplest of these, or sweep them again with a larger split.tune.")
    else:
        say(f"Best on tune: {names}", "bold")


def _print_points(points: list[SweepPoint]) -> None:
    first = points[0].finished[0]
    on_tune, on_valid = list(first.tune_scores)[:1], list(first.scores.scores)[:1]
    keys = dict.fromkeys(key for point in points for key in point.options)
    print_table(
        [
            *keys,
            "seeds",
            *(f"tune {metric}" for metric in on_tune),
            *(f"valid {metric}" for metric in on_valid),
        ],
        (
            [
                *(format_value(point.options.get(key, "")) for key in keys),
                _seed_count(point),
                *(point.tune for _ in on_tune),
                *(point.valid.get(metric, "") for metric in on_valid),
            ]
            for point in points
        ),
    )
    say()


def _seed_count(point: SweepPoint) -> str:
    done, planned = len(point.finished), len(point.runs)
    return str(done) if done == planned else f"{done} of {planned}"


def _print_failures(sweep: Sweep, verb: str) -> None:
    by_cause: dict[str, list[str]] = {}
    for name, cause in sweep.failures.items():
        by_cause.setdefault(cause, []).append(name)
    if by_cause:
        say(f"\n{len(sweep.failures)} of {len(sweep.runs)} runs {verb}.", "bold red")
    for cause, names in by_cause.items():
        say(f"{', '.join(names)}:\n  {cause}")


def _state(planned: SweepRun) -> str:
    return "finished" if planned.run else "failed" if planned.error else "pending"


def _sweep_as_json(sweep: Sweep) -> dict[str, Any]:
    ranked = [
        (rank, point) for points in rankings_of(sweep) for rank, point in enumerate(points, start=1)
    ]
    leaders, why_untested = _leaders(sweep)
    unranked = [(None, point) for point in sweep.points if not point.tune]
    return {
        "name": sweep.name,
        "folder": sweep.folder,
        "best": sweep.best.options if sweep.best else None,
        "leaders": [point.options for point in leaders],
        **({"why_untested": why_untested} if why_untested else {}),
        "points": [_point_as_json(point, rank) for rank, point in [*ranked, *unranked]],
        "failures": sweep.failures,
    }


def _point_as_json(point: SweepPoint, rank: int | None) -> dict[str, Any]:
    return {
        "rank": rank,
        "options": point.options,
        "tune_split": point.tune_split,
        "seeds": len(point.finished),
        "tune": asdict(point.tune) if point.tune else None,
        "valid": {metric: asdict(score) for metric, score in point.valid.items()},
        "runs": [
            {
                "name": planned.name,
                "seed": planned.seed,
                "state": _state(planned),
                "tune": planned.run.tune_scores if planned.run else {},
                "valid": planned.run.scores.scores if planned.run else {},
            }
            for planned in point.runs
        ],
    }
