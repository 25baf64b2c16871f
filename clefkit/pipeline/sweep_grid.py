"""Expands a grid and seeds into named runs. No data is read and nothing is written."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import islice, product
from math import prod
from typing import Any, TypeAlias

from pydantic_core import to_jsonable_python

from clefkit.api.limits import SEEDS, SWEEP_RUNS
from clefkit.errors import UsageError
from clefkit.loader.spec import format_value
from clefkit.pipeline.recipe.options import errors_in
from clefkit.pipeline.recipe.plan import IN_A_SWEEP, SEED_OFFSET, Plan, seed_range
from clefkit.store.keys import digest
from clefkit.store.sweeps import SweepPoint, SweepRun, describe_options

Grid: TypeAlias = Mapping[str, Iterable[Any]]
_Point: TypeAlias = tuple[dict[str, Any], Plan | UsageError]

_LONGEST_STEM = 76
_SEED_LIMIT = 2**31


@dataclass(frozen=True)
class ExpandedGrid:
    points: list[SweepPoint]
    settings: dict[str, dict[str, Any]]
    """By the run's name, the overrides that make it."""


def expand_grid(
    name: str, grid: Grid, seeds: int, resolve: Callable[[dict[str, Any]], Plan]
) -> ExpandedGrid:
    """Return the grid's points and their runs. `resolve` gives the plan of a point's options."""
    SEEDS.check(seeds)
    axes = {key: _values(key, values, seeds) for key, values in grid.items()}
    SWEEP_RUNS.check(prod(map(len, axes.values())) * int(seeds))
    combinations = [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]
    plans = [_plan_or_fault(options, resolve) for options in combinations]
    _refuse_typos(combinations, plans)
    _refuse_idle(combinations, plans)
    points = _without_idle_keys(combinations, plans)
    _refuse_repeats(points)
    expanded = ExpandedGrid([], {})
    for options, plan in points:
        if isinstance(plan, Plan):
            run_seeds, error = _run_seeds(plan, seeds), None
            split = plan.split.model_dump(include={"scheme", "tune", "seed", "groups"})
        else:
            run_seeds, error, split = range(seeds), str(plan), {}
        stem = _stem(name, options)
        runs = [SweepRun(name=f"{stem}-seed{seed}", seed=seed, error=error) for seed in run_seeds]
        for run in runs:
            private = {IN_A_SWEEP: True, SEED_OFFSET: run.seed - run_seeds.start}
            expanded.settings[run.name] = options | private
        stored = to_jsonable_python(options, fallback=str)
        expanded.points.append(SweepPoint(options=stored, tune_split=split, runs=runs))
    return expanded


def _values(key: str, values: Iterable[Any], seeds: int) -> list[Any]:
    is_list = isinstance(values, Iterable) and not isinstance(values, str)
    if not (listed := list(islice(values, SWEEP_RUNS.most + 1)) if is_list else []):
        raise UsageError(f"The grid needs a list of one or more values for '{key}'.")
    if seeds > 1 and key.rpartition(".")[2] == "seed" and key != "split.seed":
        raise UsageError(
            f"With --seeds, the points of a grid over '{key}' could share models. Leave it out, "
            "and choose the first seed with --set seed=N."
        )
    return listed


def _plan_or_fault(
    options: dict[str, Any], resolve: Callable[[dict[str, Any]], Plan]
) -> Plan | UsageError:
    try:
        return resolve(options | {IN_A_SWEEP: True})
    except UsageError as error:
        return error


def _refuse_typos(combinations: list[dict[str, Any]], plans: list[Plan | UsageError]) -> None:
    """Refuse a value that fits no point. Two that do not go together only fail that point."""
    points = [
        ({(key, format_value(value)) for key, value in options.items()}, plan)
        for options, plan in zip(combinations, plans, strict=True)
    ]
    usable = {pair for pairs, plan in points if isinstance(plan, Plan) for pair in pairs}
    for pairs, plan in points:
        if isinstance(plan, UsageError) and not (pairs and pairs <= usable):
            raise plan


def _refuse_idle(combinations: list[dict[str, Any]], plans: list[Plan | UsageError]) -> None:
    """Refuse an option, or a value of the grid, that takes effect at no point."""
    points = zip(combinations, plans, strict=True)
    idle = [(options, plan.idle) for options, plan in points if isinstance(plan, Plan)]
    for options, found in idle:
        everywhere = {
            key: error
            for key, error in found.items()
            if all(key in own for other, own in idle if other.get(key) == options.get(key))
        }
        if errors := errors_in(everywhere):
            raise UsageError(errors)


def _without_idle_keys(
    combinations: list[dict[str, Any]], plans: list[Plan | UsageError]
) -> list[_Point]:
    """Make one point of those that differ only in options that have no effect there."""
    points: list[_Point] = []
    for options, plan in zip(combinations, plans, strict=True):
        idle = plan.idle if isinstance(plan, Plan) else {}
        used = {key: value for key, value in options.items() if key not in idle}
        if used == options or all(used != other for other, _ in points):
            points.append((used, plan))
    return points


def _refuse_repeats(points: list[_Point]) -> None:
    seen: dict[str, dict[str, Any]] = {}
    for options, plan in points:
        if isinstance(plan, UsageError):
            continue
        resolved = repr([part.model_dump(mode="json") for part in (*plan.systems, plan.split)])
        if (first := seen.setdefault(resolved, options)) is not options:
            raise UsageError(
                f"The points {describe_options(first)} and {describe_options(options)} are the "
                "same run. Either a value is given twice, or a setting for one plugin wins over it."
            )


def _run_seeds(plan: Plan, count: int) -> range:
    """Return each run's lowest seed. They are far enough apart that no two runs share a member."""
    if not (used := seed_range(plan)) and count > 1:
        raise UsageError("--seeds needs a member to train: nothing in this run has a seed.")
    step = len(used) or 1
    if count > 1 and used.start + count * step > _SEED_LIMIT:
        raise UsageError(f"The seeds would pass {_SEED_LIMIT - 1}. Start from smaller ones.")
    return range(used.start, used.start + count * step, step)


def _stem(name: str, options: Mapping[str, Any]) -> str:
    """Name a point by its options alone, so that it keeps its runs when the grid is widened."""
    words = [f"{key}_{format_value(options[key])}" for key in sorted(options)]
    # In lower case, as some file systems take `A` and `a` for one name.
    safe = [re.sub(r"[^a-z0-9_.+-]+", "_", word.lower()) for word in words]
    stem = "-".join([name, *safe])
    if safe == words and len(stem) <= _LONGEST_STEM:
        return stem
    return f"{stem[:_LONGEST_STEM]}-{digest([name, words])[:8]}"
