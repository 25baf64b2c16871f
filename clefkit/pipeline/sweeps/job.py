"""The steps before a sweep trains: check its options, name and data, and find its finished runs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from clefkit.api import Affects, Reporter
from clefkit.data.ids import first_few
from clefkit.data.sample.folder import cached_sample
from clefkit.errors import ClefkitError
from clefkit.pipeline.build import Preview, preview_run
from clefkit.pipeline.job import resolve_plan, stated_data_of
from clefkit.pipeline.recipe.plan import Plan
from clefkit.pipeline.recipe.recipe import Recipe
from clefkit.pipeline.stages.keys import identity_of
from clefkit.pipeline.sweeps.grid import Grid, expand_grid
from clefkit.reporters import SilentReporter
from clefkit.store.code import Code
from clefkit.store.keys import digest
from clefkit.store.runs import CACHE, SWEEP, Run, check_name, open_run, restore_runs
from clefkit.store.stated_models import metrics_of
from clefkit.store.step_files import read_record
from clefkit.store.steps import StepCache
from clefkit.store.sweeps import Sweep, SweepRun, open_sweep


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

    def inputs_of(self, one: SweepRun) -> str:
        """Hash a run's options, with the content of the code and the files that they name."""
        systems = self.resolve(self.overrides[one.name]).systems
        return digest([identity_of(system, Affects.DECISION) for system in systems])

    def find_finished_runs(self) -> None:
        """Without `force`, refuse the whole sweep if another run has one of its names."""
        for one in self.sweep.runs:
            if one.error or not (folder := self.sweep.folder.parent / one.name).exists():
                continue
            try:
                preview, run = self._preview(one, SilentReporter(), force=False), open_run(folder)
            except ClefkitError:
                if self.force:
                    continue
                raise
            # A build restores models that were deleted, and tries a failed download again.
            if all(preview.fitted.values()) and _is_settled(run) and self._reads_same(one, run):
                one.run = run

    def _reads_same(self, one: SweepRun, run: Run) -> bool:
        """Say whether the files that a finished run's plugins read by themselves are unchanged."""
        reads = {name: file for stage in run.manifest.stages for name, file in stage.reads.items()}
        systems = self.resolve(self.overrides[one.name]).systems if reads else []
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
                for one in point.runs:
                    one.error = str(error)
            else:
                reporter = SilentReporter()  # One account of the data is enough.
                if not all_points:
                    return
        if faults and len(faults) == len(usable):
            raise faults[0]

    def forget_finished_runs(self, unless_refitted_by: str | None = None) -> None:
        """For `--refit`. One that was interrupted keeps the runs that it has finished."""
        earlier, kept = self.earlier, set()
        if earlier and unless_refitted_by and earlier.refit_id == unless_refitted_by:
            kept = {one.name for one in earlier.runs if one.run}
        for one in self.sweep.runs:
            if one.name not in kept:
                one.run = None

    def _preview(self, one: SweepRun, reporter: Reporter, *, force: bool) -> Preview:
        return preview_run(
            self.recipe,
            name=one.name,
            runs=self.sweep.folder.parent,
            overrides=self.overrides[one.name],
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
    job = SweepJob(
        recipe=recipe,
        sweep=Sweep(folder=root / name, points=expanded.points),
        overrides={run: {**overrides, **own} for run, own in expanded.settings.items()},
        earlier=_earlier_sweep(root / name, force),
        force=force,
        resolve=resolve,
    )
    job.find_finished_runs()
    finished = [one.name for one in job.earlier.runs if one.run] if job.earlier else []
    if dropped := [run for run in finished if run not in job.overrides]:
        reporter.warn(
            f"With this grid, '{name}' no longer includes {first_few(dropped)}. They are kept as "
            "ordinary runs, and a grid that covers them takes them back."
        )
    return job


def _is_settled(run: Run) -> bool:
    """Say whether the run has no failed download, and no step that a build would do again."""
    homes = (run.cache / name for name in run.manifest.steps)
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
