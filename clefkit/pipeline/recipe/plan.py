"""Resolves a recipe into configured plugins. No data is read and nothing is written."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from clefkit.api import (
    DecisionRule,
    Edition,
    Ensembler,
    FinishedRun,
    ObjectiveOptions,
    Plugin,
    Task,
)
from clefkit.api.backbones import each_backbone
from clefkit.api.decisions import overridden
from clefkit.api.idle import used_options
from clefkit.api.limits import MEMBERS, POST_PROCESSORS
from clefkit.api.plugin import allowed_types, option_description
from clefkit.api.systems import Member, System, stated_models
from clefkit.data.config import describe_errors
from clefkit.data.splits import SplitOptions
from clefkit.errors import ClefkitError, UsageError
from clefkit.loader import registry
from clefkit.loader.classes import source_of, spec_name
from clefkit.loader.declarations import check_declarations
from clefkit.loader.origins import origins_of
from clefkit.pipeline.recipe.external import OpenRun, external_member
from clefkit.pipeline.recipe.options import (
    Configured,
    Idle,
    Settings,
    asked_for,
    class_of,
    errors_in,
    idle_in_entries,
    idle_in_settings,
    with_carried_options,
    with_option_origins,
    without_idle,
)
from clefkit.pipeline.recipe.recipe import Entry, Recipe, spec_of
from clefkit.pipeline.stages.external_members import FileMember, RunMember
from clefkit.tasks import TASKS

DEFAULT_SEEDS = 3
IN_A_SWEEP = "sweep.point"
"""A private override: refuse no idle option, as it may serve the sweep's other points."""
SPLIT_KEYS = [f"split.{key}" for key in SplitOptions.model_fields]
_OPTION_NAME = re.compile(r"[:,]\s*(\w+)=")

SEED_OFFSET = "sweep.seed_offset"
"""A private override. Overriding `seed` would give members with seeds of their own the same one."""


@dataclass(frozen=True)
class PlannedStage:
    label: str
    system: System
    fold: tuple[int, int] | None


@dataclass(frozen=True)
class Plan:
    task: Task
    split: SplitOptions
    systems: list[System]
    """As the recipe lists them: the members, the ensembler, the post-processors."""
    copies: int
    """How many seeds, or folds, there are of each member that is trained."""
    warnings: list[str]
    idle: Idle
    """An override is under its own key."""

    def stages(self) -> list[PlannedStage]:
        folds = self.split.folds
        made: list[tuple[System, tuple[int, int] | None]] = []
        for system in self.systems:
            if not isinstance(system, Member):
                made.append((system, None))
                continue
            for step in range(self.copies):
                seeded = system.model_copy(update={"seed": system.seed + step})
                made.append((seeded, (step, folds) if folds > 1 else None))
        labels = numbered([_label(system) for system, _ in made])
        return [PlannedStage(label, *pair) for label, pair in zip(labels, made, strict=True)]

    @property
    def depends_on_edition(self) -> bool:
        return any(
            isinstance(one, ObjectiveOptions) and one.depends_on_edition() for one in self.systems
        )

    def entries(self) -> dict[str, Any]:
        """Return the plugins as a recipe states them, with every option that has an effect."""
        by_kind: dict[str, list[Entry]] = {"member": [], "ensembler": [], "post-processor": []}
        for system in self.systems:
            entry: Entry = {"plugin": spec_name(system), **used_options(system)}
            external = isinstance(system, RunMember | FileMember)
            by_kind.get(system.kind, by_kind["member"]).append(str(system) if external else entry)
        return {
            f"{TASKS[self.task].member_kind}s": by_kind["member"],
            "members": self.copies if by_kind["ensembler"] else None,
            "ensemble": next(iter(by_kind["ensembler"]), None),
            "post": by_kind["post-processor"],
        }


def task_of(recipe: Recipe) -> Task:
    if bool(recipe.taggers) == bool(recipe.captioners):
        raise UsageError(
            "A run needs taggers or captioners, and not both. "
            "Try: clefkit run build --tagger effnet --ensemble mean"
        )
    return "concepts" if recipe.taggers else "captions"


def make_plan(
    recipe: Recipe, configs: Mapping[str, Settings], overrides: Settings, open_run: OpenRun
) -> Plan:
    """Resolve options, each source winning over those before it.

    The order is: the plugin's default, each of `configs` (by file name), what `init` carries over,
    the recipe's settings, the entry's own option, and `overrides`.
    """
    resolve = partial(_resolve, recipe, list(configs.values()), open_run)
    plugins, split, idle = resolve(overrides)
    if errors_in(idle) and overrides.each():
        # An override may well make some of the recipe's options idle.
        try:
            idle_anyway = resolve(Settings({}))[2]
        except UsageError:  # The recipe needs its overrides.
            idle_anyway = {}
        idle = {key: error for key, error in idle.items() if key in idle_anyway}
    idle = {f"the recipe's {key}": error for key, error in idle.items()}
    idle |= idle_in_settings(plugins, overrides)
    if errors_in(idle) and IN_A_SWEEP not in overrides.each():
        raise UsageError(errors_in(idle))

    systems = [plugin.system for plugin in plugins]
    copies = _copies(recipe, systems[: len(recipe.taggers or recipe.captioners)], split)
    systems = _with_distinct_seeds(systems, copies)
    plan = Plan(task_of(recipe), split, systems, copies, _check_configs(configs, systems), idle)
    trained = [
        (type(stage.system), repr(stage.system), stage.fold)
        for stage in plan.stages()
        if isinstance(stage.system, Member)
    ]
    for source in filter(None, map(source_of, systems)):
        plan.warnings.extend(source.warnings)
    for ensembler in (system for system in systems if isinstance(system, Ensembler)):
        ensembler.check_members(len(plan.stages()) - 1 - len(recipe.post))
    if len(set(trained)) < len(trained):
        plan.warnings.append("Some members have the same options and seed, so they are one model.")
    return plan


def _resolve(
    recipe: Recipe, configs: Sequence[Settings], open_run: OpenRun, overrides: Settings
) -> tuple[list[Configured], SplitOptions, Idle]:
    """Return the plugins, the split, and what the recipe states in vain."""
    task = task_of(recipe)
    members = recipe.taggers or recipe.captioners
    MEMBERS.check(len(members))
    POST_PROCESSORS.check(len(recipe.post))
    entries = [
        *((TASKS[task].member_kind, entry) for entry in members),
        *([("ensembler", recipe.ensemble)] if recipe.ensemble else []),
        *(("post-processor", entry) for entry in recipe.post),
    ]
    settings, skip_idle = Settings(recipe.settings), bool(recipe.skip_idle_options)

    faults: list[str] = []
    classes: list[type[Plugin]] = []
    plugins: list[Configured] = []
    for at, (kind, entry) in enumerate(entries):
        try:
            if at < len(members) and isinstance(entry, str) and entry.startswith("@"):
                layers = [*configs, settings]
                member = external_member(entry, task, recipe.encoding, open_run, layers, overrides)
                classes.append(DecisionRule if isinstance(member, DecisionRule) else Plugin)
                own = asked_for(classes[-1], _OPTION_NAME.findall(entry), skip_idle)
                plugins.append(without_idle(member, classes[-1], own))
                continue
            spec = spec_of(entry)
            cls = class_of(kind, entry, recipe)
            classes.append(cls)
            usual = {k: v for config in configs for k, v in config.options_for(cls).items()}
            in_recipe = settings.options_for(cls) | cls._with_synonyms(dict(spec.options))
            stated = in_recipe | overrides.options_for(cls)
            if isinstance(entry, dict):  # As in a run's recipe, which spells out the defaults.
                stated = overridden(cls, in_recipe, overrides.options_for(cls))
            system = with_carried_options(partial(_configure, cls, task, open_run), usual, stated)
            is_spec = isinstance(entry, str)
            own = spec.options if is_spec else asked_for(cls, spec.options, skip_idle)
            plugins.append(without_idle(system, cls, own))
            with_option_origins(plugins[-1].system, entry, recipe, configs, overrides)
            _check_files(plugins[-1].system, usual | stated)
        except UsageError as error:
            faults.append(str(error))
    if len(classes) == len(entries):
        unknown = settings.unknown_keys(classes, SPLIT_KEYS)
        unknown += overrides.unknown_keys(classes, [*SPLIT_KEYS, IN_A_SWEEP])
        faults += [f"No plugin of this run has the option {key}" for key in unknown]
    if faults:
        raise UsageError("\n".join(dict.fromkeys(faults)))

    split = resolve_split(recipe, configs, [settings, overrides])
    idle = idle_in_entries(plugins, overrides) | idle_in_settings(plugins, settings)
    if split.folds > 1 and recipe.members not in (None, split.folds):
        idle["--members"] = (
            f"members={recipe.members} has no effect with split.folds={split.folds}, which "
            "trains a member for each fold. Give only one of them."
        )
    return plugins, split, idle


def _copies(recipe: Recipe, members: Sequence[System], split: SplitOptions) -> int:
    trains = any(isinstance(member, Member) for member in members)
    if not trains and (split.folds > 1 or (recipe.members or 1) > 1):
        raise UsageError("members and split.folds need a member to train.")
    alone = recipe.ensemble and trains and len(members) == 1
    copies = split.folds if split.folds > 1 else recipe.members or (DEFAULT_SEEDS if alone else 1)
    MEMBERS.check(sum(copies if isinstance(member, Member) else 1 for member in members))
    if len(members) * copies > 1 and not recipe.ensemble:
        example = TASKS[task_of(recipe)].usual_ensembler
        raise UsageError(
            f"Several members need an ensembler. Build with --ensemble {example}, or put ensemble ="
            f' "{example}" in the recipe.'
        )
    return copies


def _with_distinct_seeds(systems: Sequence[System], copies: int) -> list[System]:
    """Give a member that is listed again the next free seeds, unless its seed is stated."""
    distinct: list[System] = []
    taken: dict[tuple[type, str], set[int]] = {}
    for system in systems:
        if isinstance(system, Member):
            alike = (type(system), repr(system.model_copy(update={"seed": 0})))
            seeds, first = taken.setdefault(alike, set()), system.seed
            is_free = "seed" not in system.model_fields_set
            while is_free and not seeds.isdisjoint(range(first, first + copies)):
                first += 1
            seeds.update(range(first, first + copies))
            system = system.model_copy(update={"seed": first}) if first != system.seed else system
        distinct.append(system)
    return distinct


def _configure(cls: type[Plugin], task: Task, open_run: OpenRun, options: dict[str, Any]) -> System:
    runs = {
        key: open_run(value)
        for key, field in cls.model_fields.items()
        if FinishedRun in allowed_types(field.annotation)
        and isinstance(value := options.get(key), str)
        and value.startswith("@")
    }
    system = registry.configure(cls, options | runs)
    if not isinstance(system, System) or task not in system.tasks:
        raise UsageError(f"The {cls.kind} '{cls.name}' does not work on {task}.")
    check_declarations(system)
    return system


def _check_files(system: System, options: Mapping[str, Any]) -> None:
    cls = type(system)
    for key, value in system:
        if isinstance(value, Path) and not value.exists():
            raise UsageError(
                f"The {cls.kind} '{cls.name}' cannot take {key}={options.get(key, value)}: "
                f"{value} does not exist. {option_description(cls, key)}"
            )
    for model in stated_models(system):
        each_backbone(model)  # A faulty A+B is refused before any stage downloads.


def _check_configs(configs: Mapping[str, Settings], systems: Sequence[System]) -> list[str]:
    """Refuse a `clefkit.toml`'s keys that no installed plugin has, or return them as warnings."""
    catalogue = registry.list_plugins()
    classes = [plugin.cls for plugin in catalogue.plugins]
    classes += [type(system) for system in systems if source_of(system)]
    faults = [
        f"{source}: no installed plugin has the option {key}"
        for source, settings in configs.items()
        for key in settings.unknown_keys(classes, SPLIT_KEYS)
    ]
    if faults and not catalogue.broken:
        raise ClefkitError("\n".join(faults))
    return faults  # Only warnings: the keys may belong to a plugin that failed to load.


def resolve_split(
    recipe: Recipe, below: Sequence[Settings], above: Sequence[Settings]
) -> SplitOptions:
    sources = [
        *(layer.scoped("split") for layer in below),
        recipe.split.model_dump(exclude_unset=True),
        *(layer.scoped("split") for layer in above),
    ]
    try:
        return SplitOptions.model_validate({k: v for source in sources for k, v in source.items()})
    except ValidationError as error:
        raise UsageError(
            f"The split cannot be made. {describe_errors(error, SplitOptions)}"
        ) from None


def _label(system: System) -> str:
    if isinstance(system, FileMember):
        return f"@{system.files[0].name}"
    if isinstance(system, RunMember):
        return f"@{Path(str(system)[1:]).name}"
    return system.name


def numbered(labels: Sequence[str]) -> list[str]:
    totals = Counter(labels)
    return [
        f"{label} #{labels[: at + 1].count(label)}" if totals[label] > 1 else label
        for at, label in enumerate(labels)
    ]


def with_seed_offset(plan: Plan, offset: int) -> Plan:
    """Add to the seed of every plugin that has one. The split's seed stays."""

    def moved(system: System) -> System:
        seed = _seed_of(system)
        return system if seed is None else system.model_copy(update={"seed": seed + offset})

    return replace(plan, systems=list(map(moved, plan.systems))) if offset else plan


def with_plain_sums(plan: Plan, edition: Edition) -> Plan:
    """Spell out each plugin's objective, which depends on the edition."""
    return replace(plan, systems=[plain_system(system, edition) for system in plan.systems])


def plain_system(system: System, edition: Edition) -> System:
    if not isinstance(system, ObjectiveOptions):
        return system
    metric = partial(registry.create, "metric", origins=origins_of(system))
    return system.with_plain_sums(edition.captions, metric)


def seed_range(plan: Plan) -> range:
    """Return the range of the members' seeds or, if no member is trained, the later stages'."""
    systems = [stage.system for stage in plan.stages()]
    members = [system for system in systems if isinstance(system, Member)]
    seeds = [seed for seed in map(_seed_of, members or systems) if seed is not None]
    return range(min(seeds), max(seeds) + 1) if seeds else range(0)


def _seed_of(system: System) -> int | None:
    seed = dict(system).get("seed")
    return seed if isinstance(seed, int) else None
