"""`clefkit run sweep`: check a grid of options times seeds, then build each as an ordinary run."""

import gc
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from clefkit.api import Affects, Reporter
from clefkit.data.ids import first_few
from clefkit.data.sample import cached_sample
from clefkit.distributed.launch import needs_launch
from clefkit.distributed.torchrun import check_devices, started_by_torchrun
from clefkit.errors import ClefkitError, UsageError, brief_cause
from clefkit.output import SilentReporter, WarningLog, default_reporter
from clefkit.pipeline.build import Preview, build_run, preview_run
from clefkit.pipeline.job import edition_of, resolve_plan, stated_data_of
from clefkit.pipeline.recipe.plan import Plan, with_plain_sums
from clefkit.pipeline.recipe.recipe import Recipe
from clefkit.pipeline.stages.keys import identity_of
from clefkit.pipeline.sweep_grid import Grid, expand_grid
from clefkit.pipeline.tracking import checked_trackers
from clefkit.store.code import Code
from clefkit.store.keys import digest
from clefkit.store.reuse import refitting
from clefkit.store.runs import (
    CACHE,
    SWEEP,
    PathLike,
    Run,
    cache_of,
    check_name,
    open_run,
    restore_runs,
    runs_folder,
)
from clefkit.store.stated_models import metrics_of
from clefkit.store.step_files import read_record
from clefkit.store.steps import StepCache
from clefkit.store.sweeps import Sweep, SweepRun, open_sweep, write_sweep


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
    trial: bool = True,
    devices: int = 1,
    log_to: Sequence[str] = (),
    reporter: Reporter | None = None,
) -> Sweep:
    """Build a run for each seed and each combination of the `grid`'s values, unless it is finished.

    The grid's keys are settings, as in `overrides`. A run that fails gives a warning and is listed
    in the result's `failures`. The other arguments are those of `build_run`.

    The grid's values win over the recipe. An option is varied only where it has an effect, so
    `freeze` true and false with two values of `backbone_lr` make three points. Points with
    different tune splits are ranked apart, and the sweep then has no `best`.

    The first run of a point has the seeds of `build_run`. Each further run moves them all, so that
    no two share a member: an ensemble of three gets 0 to 2, then 3 to 5. Members that are runs or
    files are the same in every run, so the standard deviation says nothing of their variation.

    Runs are built one after another, each on all `devices`. With `refit`, each trains its own
    models, even where points could share one.
    """
    if started_by_torchrun():
        # A run may fail in one process only, and the others would then wait for it.
        raise UsageError("A sweep cannot run under torchrun. Start it once, with --devices N.")
    log_to = checked_trackers(log_to)
    if needs_launch(devices):
        check_devices(devices)
    reporter = reporter or default_reporter()
    root, log = runs_folder(runs), WarningLog(reporter)
    job = prepare_sweep(recipe, name, grid or {}, seeds, root, overrides or {}, force, log)
    job.check_points(all_points=False, reporter=SilentReporter())
    to_build = [entry for entry in job.sweep.runs if not entry.error and (refit or not entry.run)]
    at_start = {entry.name: job.inputs_of(entry) for entry in to_build}
    noted: set[str] = set()

    def build(entry: SweepRun) -> Run:
        if job.inputs_of(entry) != at_start[entry.name]:
            raise ClefkitError(
                "Its code, its settings or a file that it uses changed during the sweep, so it "
                "would differ from the earlier runs. Undo that and repeat the sweep, or pass "
                "--force to build all with the change."
            )
        return build_run(
            recipe,
            name=entry.name,
            runs=root,
            overrides=job.overrides[entry.name],
            force=force,
            refit=refit,
            trial=trial,
            devices=devices,
            log_to=log_to,
            reporter=_RunReporter(reporter, log, noted),
        )

    command = repr([recipe, job.overrides])
    with refitting(root / CACHE, command) if refit else nullcontext() as refit_id:
        sweep = replace(job.sweep, refit_id=refit_id)
        if refit:
            job.forget_finished_runs(unless_refitted_by=refit_id)
        write_sweep(sweep)
        for number, entry in enumerate(sweep.runs, start=1):
            title = f"Run {number} of {len(sweep.runs)}: {entry.name}"
            log.note(f"{title} is already finished." if entry.run else title)
            if entry.run:
                for warning in entry.run.manifest.warnings:
                    log.warn(warning)
            elif not entry.error:
                _try_to_build(entry, build)
                write_sweep(sweep)
                gc.collect()  # A failed fit leaves its model in reference cycles, on the device.
            if entry.error:
                log.warn(f"{entry.name} failed. {entry.error}")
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


class _RunReporter(Reporter):
    """Reports one build of a sweep, less what an earlier one has said about the data.

    A build's account of its data ends with the line that gives the edition and the splits' sizes.
    What follows is about the run itself, even where another run had the same words.
    """

    def __init__(self, reporter: Reporter, log: WarningLog, noted: set[str]) -> None:
        self._reporter, self._log, self._noted = reporter, log, noted
        self._is_about_data = True

    def note(self, message: str) -> None:
        if not (self._is_about_data and message in self._noted):
            self._reporter.note(message)
        if self._is_about_data:
            self._noted.add(message)
            self._is_about_data = not message.startswith("Edition ")

    def warn(self, message: str) -> None:
        (self._log if self._is_about_data else self._reporter).warn(message)

    def progress(
        self, description: str, total: int
    ) -> AbstractContextManager[Callable[[int], None]]:
        return self._reporter.progress(description, total)


def _try_to_build(entry: SweepRun, build: Callable[[SweepRun], Run]) -> None:
    try:
        entry.run = build(entry)
    except ClefkitError as error:
        entry.error = str(error)
    except Exception as error:  # A plugin can raise anything. Ctrl-C and SIGTERM pass.
        last = traceback.extract_tb(error.__traceback__)[-1]
        place = f"{Path(last.filename).name}, line {last.lineno}"
        entry.error = f"{type(error).__name__} in {place}: {brief_cause(error)}."


@dataclass(frozen=True, kw_only=True)
class SweepJob:
    recipe: Recipe
    sweep: Sweep
    overrides: dict[str, dict[str, Any]]
    """By the run's name."""
    earlier: Sweep | None
    """The stored sweep of this name."""
    force: bool
    resolve: Callable[[Mapping[str, Any]], Plan]
    """Resolves the recipe with these overrides, reading its files as they are now."""

    def inputs_of(self, entry: SweepRun) -> str:
        """Hash a run's options, with the content of the code and the files that they name."""
        systems = self.resolve(self.overrides[entry.name]).systems
        return digest([identity_of(system, Affects.DECISION) for system in systems])

    def find_finished_runs(self) -> None:
        """Mark the finished runs. Without `force`, fail if another run has one of the names."""
        for entry in self.sweep.runs:
            if entry.error or not (folder := self.sweep.folder.parent / entry.name).exists():
                continue
            try:
                preview, run = self._preview(entry, SilentReporter(), force=False), open_run(folder)
            except ClefkitError:
                if self.force:
                    continue
                raise
            # A build restores models that were deleted, and tries a failed download again.
            if all(preview.fitted.values()) and _is_settled(run) and self._reads_same(entry, run):
                entry.run = run

    def _reads_same(self, entry: SweepRun, run: Run) -> bool:
        """Say whether the files that a finished run's plugins read by themselves are unchanged."""
        reads = {name: file for stage in run.manifest.stages for name, file in stage.reads.items()}
        systems = self.resolve(self.overrides[entry.name]).systems if reads else []
        metrics = [metric for system in systems for metric in metrics_of(system)]
        return Code.of([*systems, *metrics]).still_reads(reads)

    def check_points(self, *, all_points: bool, reporter: Reporter) -> None:
        """Mark the points that cannot be built. Raise a fault that all have, such as bad data."""
        usable = [point for point in self.sweep.points if not point.runs[0].error]
        faults = []
        for point in usable:
            try:
                self._preview(point.runs[0], reporter, force=True)
            except ClefkitError as error:
                faults.append(error)
                for entry in point.runs:
                    entry.error = str(error)
            else:
                reporter = SilentReporter()  # One account of the data is enough.
                if not all_points:
                    return
        if faults and len(faults) == len(usable):
            raise faults[0]

    def forget_finished_runs(self, unless_refitted_by: str | None = None) -> None:
        """Mark all runs as still to build, but those that an interrupted `--refit` has finished."""
        earlier, kept = self.earlier, set()
        if earlier and unless_refitted_by and earlier.refit_id == unless_refitted_by:
            kept = {entry.name for entry in earlier.runs if entry.run}
        for entry in self.sweep.runs:
            if entry.name not in kept:
                entry.run = None

    def _preview(self, entry: SweepRun, reporter: Reporter, *, force: bool) -> Preview:
        return preview_run(
            self.recipe,
            name=entry.name,
            runs=self.sweep.folder.parent,
            overrides=self.overrides[entry.name],
            force=force,
            reporter=reporter,
        )


def prepare_sweep(
    recipe: Recipe,
    name: str,
    grid: Grid,
    seeds: int,
    root: Path,
    overrides: Mapping[str, Any],
    force: bool,
    reporter: Reporter,
) -> SweepJob:
    check_name(name)
    cache = StepCache(root / CACHE, SilentReporter())
    data = stated_data_of(recipe) or cached_sample(cache)
    resolve = partial(resolve_plan, recipe, data, cache=cache)
    expanded = expand_grid(name, grid, seeds, lambda point: resolve({**overrides, **point}))

    def as_built(settings: Mapping[str, Any]) -> Plan:
        if (plan := resolve(settings)).depends_on_edition:
            return with_plain_sums(plan, edition_of(recipe, data, cache))
        return plan

    job = SweepJob(
        recipe=recipe,
        sweep=Sweep(folder=root / name, points=expanded.points),
        overrides={run: {**overrides, **own} for run, own in expanded.settings.items()},
        earlier=_earlier_sweep(root / name, force),
        force=force,
        resolve=as_built,
    )
    job.find_finished_runs()
    finished = [entry.name for entry in job.earlier.runs if entry.run] if job.earlier else []
    if dropped := [run for run in finished if run not in job.overrides]:
        reporter.warn(
            f"With this grid, '{name}' no longer includes {first_few(dropped)}. They are kept as "
            "ordinary runs, and a grid that covers them takes them back."
        )
    return job


def _is_settled(run: Run) -> bool:
    """Say whether the run has no failed download, and no step that a build would do again."""
    homes = (cache_of(run) / name for name in run.manifest.steps)
    steps = (read_record(home) for home in homes if home.is_dir())
    return all(step.reusable and not step.fallbacks for step in steps)


def _earlier_sweep(folder: Path, force: bool) -> Sweep | None:
    restore_runs(folder.parent)
    if not (folder / SWEEP).is_file():
        # A first write that was killed leaves only a hidden file.
        if folder.is_file() or any(folder.glob("[!.]*")):
            raise ClefkitError(f"{folder} exists and is not a sweep. Choose another --name.")
        return None
    try:
        return open_sweep(folder)
    except ClefkitError:
        if force:
            return None
        raise
