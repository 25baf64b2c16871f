"""`clefkit doctor`: is this machine ready, are a recipe's models here, and do they fit?"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from clefkit.api import Edition, Metric, Reporter
from clefkit.api.systems import fetched_names
from clefkit.data.sample import cached_sample
from clefkit.doctor.machine import DeviceCheck, Machine, inspect_machine, try_devices
from clefkit.doctor.scorers import MetricNeeds, check_metrics
from clefkit.doctor.units import GIB, gibibytes
from clefkit.errors import ClefkitError, UsageError
from clefkit.output import WarningLog
from clefkit.pipeline.build import preview_run
from clefkit.pipeline.estimate import Estimate
from clefkit.pipeline.job import edition_of, resolve_plan, stated_data_of
from clefkit.pipeline.recipe.options import stated_edition
from clefkit.pipeline.recipe.plan import with_plain_sums
from clefkit.pipeline.recipe.recipe import Recipe
from clefkit.pipeline.stages.chain import make_stage
from clefkit.pipeline.stages.stage import Stage
from clefkit.scoring.editions import EditionChoice, choose_edition
from clefkit.store.runs import CACHE, PathLike, runs_folder
from clefkit.store.stated_models import metrics_of
from clefkit.store.steps import StepCache


@dataclass(frozen=True, kw_only=True)
class Needs:
    """The pretrained models of one stage."""

    stage: str
    models: list[str]
    ready: bool
    """Whether they are in the runs folder's cache, so that a build needs no network for them."""
    problem: str | None


@dataclass(frozen=True, kw_only=True)
class Diagnosis:
    """What `diagnose` found: the machine, and what a recipe and its metrics need."""

    machine: Machine
    needs: list[Needs]
    stated_memory_gib: float | None = None
    """The recipe's `memory_gib`."""
    memory_problems: list[str] = field(default_factory=list)
    """Why the build cannot fit this machine's device, with the remedy."""
    metrics: list[MetricNeeds] = field(default_factory=list)
    estimate: Estimate | None = None
    """The build's time, disk and memory. It needs the data, and the models fetched."""
    why_no_estimate: str | None = None

    @property
    def all_needs(self) -> list[Needs | MetricNeeds]:
        return [*self.needs, *self.metrics]


def diagnose(
    recipe: Recipe | None = None,
    *,
    metrics: Sequence[str | Metric] = (),
    edition: EditionChoice = None,
    download: bool = False,
    trial: bool = True,
    runs: PathLike | None = None,
    overrides: Mapping[str, Any] | None = None,
    reporter: Reporter | None = None,
) -> Diagnosis:
    """Check the machine, and list a recipe's pretrained models.

    With `download`, fetch them, after a warning if the recipe's `memory_gib` cannot fit. `metrics`
    are SPECs as for `score`, of the `edition`: each is tried, and with `download` its models and
    data are fetched. So are the metrics that the recipe trains or chooses by. With `trial`, a
    recipe whose data and models are here is timed on a few real steps of each stage.
    """
    root = runs_folder(runs)
    log = WarningLog(reporter)
    if recipe is None:
        if download and not metrics:
            raise UsageError(
                "Say what to download for, with --recipe, --tagger, --captioner or --metric."
            )
        rules = choose_edition(edition, ()) if metrics else None
        scorers = check_metrics(metrics, rules, download, log) if rules else []
        return Diagnosis(machine=inspect_machine(root, try_devices()), needs=[], metrics=scorers)
    cache = StepCache(root / CACHE, log)
    # The sample's small settings would name other models than a real build needs.
    data = stated_data_of(recipe) or (cached_sample(cache) if recipe.sample else None)
    plan = resolve_plan(recipe, data, overrides or {}, cache)
    rules = _edition(edition, recipe, data if metrics or plan.depends_on_edition else None, cache)
    plan = with_plain_sums(plan, rules)
    used = [metric for system in plan.systems for metric in metrics_of(system)]
    stages = [
        make_stage(planned.label, planned.system, plan.task, cache) for planned in plan.stages()
    ]
    devices = try_devices()
    # The stated figure is that of the recipe as written.
    too_large = _memory_problems(None if overrides else recipe.memory_gib, devices)
    if download:  # It goes ahead all the same: the build may be meant for another machine.
        for problem in filter(None, [*(device.problem for device in devices), *too_large]):
            cache.reporter.warn(problem)
    # The metrics come first, as a stage's `prepare` fetches none of their data.
    scorers = check_metrics(metrics, rules, download, log, used)
    needs = [_needs(stage, download) for stage in stages]
    listed = [need for need in needs if need.models or need.problem]
    estimate, why_not = None, None
    is_ready = all(need.ready for need in listed) and all(need.ready for need in scorers)
    if trial and data is None:
        why_not = "For the build's time, disk and memory, pass --data DIR."
    elif trial and is_ready and not too_large:
        stated = recipe.model_copy(update={"edition": edition}) if edition else recipe
        try:
            estimate = preview_run(
                stated, runs=root, overrides=overrides, force=True, download=True, reporter=log
            ).estimate
        except ClefkitError as error:  # The rest of the diagnosis still stands.
            why_not = f"The build could not be timed. {error}"
    return Diagnosis(
        estimate=estimate,
        why_no_estimate=why_not,
        machine=inspect_machine(root, devices),
        needs=listed,
        stated_memory_gib=recipe.memory_gib,
        memory_problems=too_large,
        metrics=scorers,
    )


def _memory_problems(stated_gib: float | None, devices: Sequence[DeviceCheck]) -> list[str]:
    """Explain that the recipe's stated memory cannot fit, if it cannot."""
    # Each process holds a whole copy of the model, so the smallest card decides.
    device = min(devices, key=lambda device: device.memory)
    if stated_gib is None or stated_gib * GIB <= device.memory:
        return []
    return [
        f"The recipe states that it needs at least {stated_gib:g} GiB, and {device.name} has "
        f"{gibibytes(device.memory)}. Choose a smaller recipe: `clefkit plugins list` shows what "
        "each needs."
    ]


def _edition(stated: EditionChoice, recipe: Recipe, data: Path | None, cache: StepCache) -> Edition:
    """Return the edition that a build would take. The data is read only if none is stated."""
    if (stated := stated or stated_edition(recipe)) or data is None:
        return choose_edition(stated, ())
    try:
        return edition_of(recipe, data, cache)
    except ClefkitError as error:
        raise ClefkitError(f"{error}\nWith --edition YEAR, doctor reads no data.") from None


def _needs(stage: Stage[Any], download: bool) -> Needs:
    problem = None
    if download:
        try:
            stage.prepare()
        except ClefkitError as error:
            problem = str(error)
    prepared = stage.prepared()
    if prepared and prepared.fallbacks and not problem:
        name = min(prepared.fallbacks)
        about_it = (warning for warning in prepared.warnings if name in warning)
        problem = next(about_it, f"The pretrained weights of '{name}' could not be fetched.")
    ready = prepared is not None and problem is None
    return Needs(
        stage=stage.label, models=fetched_names(stage.plugin), ready=ready, problem=problem
    )
