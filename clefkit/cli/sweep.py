"""`clefkit run sweep`."""

import re
import shlex
from dataclasses import asdict
from functools import partial
from typing import Annotated, Any

from typer import Exit, Option

import clefkit
from clefkit.cli import options
from clefkit.cli.build import check_trackers, recipe_from_flags
from clefkit.cli.terminal import (
    TerminalReporter,
    handling_errors,
    print_json,
    print_table,
    say,
    short_path,
)
from clefkit.errors import UsageError
from clefkit.spec import format_value, parse_assignments
from clefkit.store.provenance import stages_of
from clefkit.store.sweeps import Sweep, SweepPoint, SweepRun, describe_options

_COMMA_OUTSIDE_BRACKETS = re.compile(r",(?![^\[]*\])")


def sweep(
    name: Annotated[
        str, Option("--name", metavar="NAME", help="The sweep's name, which starts its runs' too.")
    ],
    grid: Annotated[
        list[str] | None,
        options.repeatable("--grid", "KEY=V1,V2,...", "The values to try for a key of --set."),
    ] = None,
    seeds: Annotated[int, Option(metavar="N", min=1, help="Runs of each point of the grid.")] = 1,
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
    runs: options.Runs = None,
    skip_bad_images: options.SkipBadImages = False,
    devices: options.Devices = 1,
    log_to: options.LogTo = None,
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
        build_sweep = partial(clefkit.build_sweep, devices=devices, log_to=log_to or ())
        call = clefkit.preview_sweep if dry_run else build_sweep
        result = call(
            planned,
            name=name,
            grid={key: _values(key, text) for key, text in parse_assignments(grid or []).items()},
            seeds=seeds,
            runs=runs,
            overrides=overrides,
            force=force,
            refit=refit,
            reporter=TerminalReporter(),
        )
    if as_json:
        print_json(_as_json(result))
    else:
        say()
        (_print_preview if dry_run else _print_results)(result)
        _print_failures(result, "would fail" if dry_run else "failed")
    if result.failures:
        raise Exit(1)


def _values(key: str, text: str) -> list[str]:
    values = [value.strip() for value in _COMMA_OUTSIDE_BRACKETS.split(text)]
    if not all(values) or any(value.count("[") != value.count("]") for value in values):
        raise UsageError(
            f"--grid {key}={text} has an empty value or an unmatched bracket. Write it as "
            f"{key}=V1,V2, or for lists as '{key}=[V1,V2],[V3]'."
        )
    return [value[1:-1] if value[0] + value[-1] == "[]" else value for value in values]


def _print_preview(sweep: Sweep) -> None:
    print_table(
        ["run", "options", "state"],
        ([one.name, point.label, _state(one)] for point in sweep.points for one in point.runs),
    )
    pending = sum(_state(one) == "pending" for one in sweep.runs)
    say(f"\n{pending} of {len(sweep.runs)} runs would be built.")


def _print_results(sweep: Sweep) -> None:
    rankings = sweep.rankings
    for ranked in rankings:
        if len(rankings) > 1:
            split = {f"split.{key}": value for key, value in ranked[0].tune_split.items()}
            say(describe_options(split), "bold")
        _print_points(ranked)
    if unranked := [point for point in sweep.points if point.finished and not point.tune]:
        say("Not ranked, as they have no tune score:", "bold")
        _print_points(unranked)
    if not (finished := [one.run for one in sweep.runs if one.run]):
        return
    if any(len(point.finished) > 1 for point in sweep.points):
        say("Scores are the mean ± sample standard deviation over seeds.")
    if len(rankings) > 1:
        say("Each tune split is ranked by itself: scores on other images are not comparable.")
    if finished[0].manifest.data.sample:
        say("These scores are on the built-in synthetic sample.")
    stages = (stage for run in finished for stage in stages_of(run))
    if random := dict.fromkeys(name for stage in stages for name in stage.random_weights):
        say(f"A model started from random weights, not pretrained ones: {', '.join(random)}.")
    if best := sweep.best:
        say(f"Best on tune: {', '.join(run.name for run in best.finished)}", "bold")
        if tied := [one.label for one in rankings[0][1:] if one.tune == best.tune]:
            say(f"The same score on tune: {'; '.join(tied)}")
    say(f"For a paper's table: clefkit compare {shlex.quote(str(short_path(sweep.folder)))}")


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


def _state(one: SweepRun) -> str:
    return "finished" if one.run else "failed" if one.error else "pending"


def _as_json(sweep: Sweep) -> dict[str, Any]:
    ranked = [(rank, one) for points in sweep.rankings for rank, one in enumerate(points, start=1)]
    unranked = [(None, point) for point in sweep.points if not point.tune]
    return {
        "name": sweep.name,
        "folder": sweep.folder,
        "best": sweep.best.options if sweep.best else None,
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
                "name": one.name,
                "seed": one.seed,
                "state": _state(one),
                "tune": one.run.tune_scores if one.run else {},
                "valid": one.run.scores.scores if one.run else {},
            }
            for one in point.runs
        ],
    }
