"""Finds which parts of a recipe, and which of a plugin's options, the user did not state."""

from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

from clefkit import registry
from clefkit.api import Edition, FinishedRun, Plugin
from clefkit.local.origins import Origin, origins_of, texts_in, winning_origins, with_origins
from clefkit.pipeline.recipe.recipe import Entry, Recipe, spec_of
from clefkit.pipeline.recipe.settings import Settings

P = TypeVar("P", bound=Plugin)


def class_of(kind: str, entry: Entry, recipe: Recipe) -> type[Plugin]:
    """Return an entry's class. A file that a run's recipe names needs the user's trust."""
    origin = _origin_in(recipe, entry)
    return registry.resolve(kind, spec_of(entry), [origin] if origin else [])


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
