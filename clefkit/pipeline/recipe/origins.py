"""Finds which parts of a recipe, and which of a plugin's options, the user did not state."""

from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

from clefkit import registry
from clefkit.api import Edition, FinishedRun, Plugin
from clefkit.local.classes import from_run
from clefkit.local.origins import Origin, origins_of, texts_in, winning_origins, with_origins
from clefkit.pipeline.recipe.recipe import Entry, Recipe, spec_of
from clefkit.pipeline.recipe.settings import Settings
from clefkit.store.manifest import StageRecord
from clefkit.store.runs import Run, intact_run

P = TypeVar("P", bound=Plugin)


def class_of(kind: str, entry: Entry, recipe: Recipe) -> type[Plugin]:
    """Return an entry's class. A run's recipe gets the run's code, which needs the user's trust."""
    origin, spec = _origin_in(recipe, entry), spec_of(entry)
    if origin and (run := intact_run(origin.path)):
        for record in run.manifest.stages:
            is_installed = record.package != "local"
            if is_installed and record.source and (record.kind, record.plugin) == (kind, spec.name):
                return recorded_class(run, record)
    return registry.resolve(kind, spec, [origin] if origin else [])


def recorded_class(run: Run, record: StageRecord) -> type[Plugin]:
    """Return the class of a run's stage, from the run's copy if the installed one differs."""
    if record.source:
        installed = [] if record.package == "local" else registry.installed(record.kind)
        namesakes = [one.cls for one in installed if one.cls.name == record.plugin]
        return from_run(run.folder, record.source, record.reads, namesakes)
    return registry.find(record.kind, record.plugin).cls


def stated_edition(recipe: Recipe) -> str | Edition | None:
    """Return the recipe's edition, under the same rule."""
    if recipe.edition and (origin := _origin_in(recipe, recipe.edition)):
        edition: Edition = registry.create("edition", recipe.edition, [origin])
        return edition
    return recipe.edition


def with_option_origins(
    plugin: P, entry: Entry, recipe: Recipe, configs: Sequence[Settings], overrides: Settings
) -> P:
    """Mark the options of an entry's plugin that came from a data folder or from a run."""
    cls = type(plugin)
    layers = [(config.options_for(cls), config.origin) for config in configs]
    run = next((value for _, value in plugin if isinstance(value, FinishedRun)), None)
    if run and (carried := plugin.carried_options()):
        layers.append((carried, Origin(path=Path(str(run)[1:]), options=carried, is_run=True)))
    layers += [
        (Settings(recipe.settings).options_for(cls), _origin_in(recipe, recipe.settings)),
        (spec_of(entry).options, _origin_in(recipe, entry)),
        (overrides.options_for(cls), None),
    ]
    return with_origins(plugin, winning_origins(layers))


def _origin_in(recipe: Recipe, part: object) -> Origin | None:
    """Return the run that a recipe was loaded from, unless the user has replaced this part."""
    origin = next(iter(origins_of(recipe)), None)
    is_spec_of_run = origin and isinstance(part, str) and part in texts_in(origin.options)
    return origin if is_spec_of_run or isinstance(part, dict) else None
