"""Checks a sweep, then builds its runs one after another."""

import gc
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from clefkit.api import Reporter
from clefkit.distributed.launch import needs_launch
from clefkit.distributed.torchrun import check_devices, started_by_torchrun
from clefkit.errors import ClefkitError, UsageError, brief_cause
from clefkit.pipeline.build import build_run
from clefkit.pipeline.recipe.recipe import Recipe
from clefkit.pipeline.sweeps.grid import Grid
from clefkit.pipeline.sweeps.job import prepare_sweep
from clefkit.pipeline.tracking.trackers import checked_trackers
from clefkit.reporters import SilentReporter, WarningLog
from clefkit.store.refit import refitting
from clefkit.store.runs import CACHE, PathLike, Run, runs_folder
from clefkit.store.sweeps import Sweep, SweepRun, write_sweep


def build_sweep(
    recipe: Recipe,
    *,
    name: str,
    grid: Grid | None = None,
    seeds: int = 1,
    runs: PathLike | None = None,
    overrides: Mapping[str, Any] | None = None,
    force: bool = False,
    refit: bool = False,
    devices: int = 1,
    log_to: Sequence[str] = (),
    reporter: Reporter | None = None,
) -> Sweep:
    """Build a run for each seed and each combination of the `grid`'s values, unless it is finished.

    The grid's keys are settings, as in `overrides`. A run that fails gives a warning and is listed
    in the result's `failures`. The other arguments are those of `build_run`.
    """
    if started_by_torchrun():
        # A run may fail in one process only, and the others would then wait for it.
        raise UsageError("A sweep cannot run under torchrun. Start it once, with --devices N.")
    log_to = checked_trackers(log_to)
    if needs_launch(devices):
        check_devices(devices)
    root, log = runs_folder(runs), WarningLog(reporter)
    job = prepare_sweep(recipe, name, grid or {}, seeds, root, overrides or {}, force, log)
    job.check_points(all_points=False, reporter=SilentReporter())
    to_build = [one for one in job.sweep.runs if not one.error and (refit or not one.run)]
    at_start = {one.name: job.inputs_of(one) for one in to_build}

    def build(one: SweepRun) -> Run:
        if job.inputs_of(one) != at_start[one.name]:
            raise ClefkitError(
                "Its code, its settings or a file that it uses changed during the sweep, so it "
                "would differ from the earlier runs. Undo that and repeat the sweep, or pass "
                "--force to build all with the change."
            )
        return build_run(
            recipe,
            name=one.name,
            runs=root,
            overrides=job.overrides[one.name],
            force=force,
            refit=refit,
            devices=devices,
            log_to=log_to,
            reporter=reporter,
        )

    command = repr([recipe, job.overrides])
    with refitting(root / CACHE, command) if refit else nullcontext() as refit_id:
        sweep = replace(job.sweep, refit_id=refit_id)
        if refit:
            job.forget_finished_runs(unless_refitted_by=refit_id)
        write_sweep(sweep)
        for number, one in enumerate(sweep.runs, start=1):
            title = f"Run {number} of {len(sweep.runs)}: {one.name}"
            log.note(f"{title} is already finished." if one.run else title)
            if one.run:
                for warning in one.run.manifest.warnings:
                    log.warn(warning)
            elif not one.error:
                _try_to_build(one, build)
                write_sweep(sweep)
                gc.collect()  # A failed fit leaves its model in reference cycles, on the device.
            if one.error:
                log.warn(f"{one.name} failed. {one.error}")
    return sweep


def preview_sweep(
    recipe: Recipe,
    *,
    name: str,
    grid: Grid | None = None,
    seeds: int = 1,
    runs: PathLike | None = None,
    overrides: Mapping[str, Any] | None = None,
    force: bool = False,
    refit: bool = False,
    reporter: Reporter | None = None,
) -> Sweep:
    """Check a sweep as `build_sweep` would, and return its runs, but fetch and train nothing."""
    root, log = runs_folder(runs), WarningLog(reporter)
    job = prepare_sweep(recipe, name, grid or {}, seeds, root, overrides or {}, force, log)
    job.check_points(all_points=True, reporter=log)
    if refit:
        job.forget_finished_runs()
    return job.sweep


def _try_to_build(one: SweepRun, build: Callable[[SweepRun], Run]) -> None:
    try:
        one.run = build(one)
    except ClefkitError as error:
        one.error = str(error)
    except Exception as error:  # A plugin can raise anything. Ctrl-C and SIGTERM pass.
        last = traceback.extract_tb(error.__traceback__)[-1]
        place = f"{Path(last.filename).name}, line {last.lineno}"
        one.error = f"{type(error).__name__} in {place}: {brief_cause(error)}."
