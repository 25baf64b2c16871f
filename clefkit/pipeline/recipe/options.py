"""Gives a plugin its options from all their sources, and finds those that were stated in vain."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from clefkit.api import Edition, FinishedRun, Plugin
from clefkit.api.idle import idle_options_of, refusal
from clefkit.api.limits import OPTIONS
from clefkit.api.systems import System
from clefkit.errors import did_you_mean
from clefkit.loader import registry
from clefkit.loader.classes import from_run
from clefkit.loader.origins import Origin, origins_of, texts_in, winning_origins, with_origins
from clefkit.pipeline.recipe.recipe import Entry, Recipe, spec_of
from clefkit.store.manifest import StageRecord
from clefkit.store.runs import Run, intact_run

Idle = dict[str, str | None]
"""The stated options that have no effect, each with its error, or None if it is harmless."""

P = TypeVar("P", bound=Plugin)


class Settings:
    """Keys are `option`, or `plugin.option` for one plugin and its presets."""

    def __init__(self, stated: Mapping[str, Any], origin: Origin | None = None) -> None:
        self.origin = origin
        """Set for a data folder's settings."""
        self.stated: dict[str, Any] = {}
        for key, value in stated.items():
            if isinstance(value, Mapping):  # TOML reads a dotted key as a table.
                self.stated |= {f"{key}.{inner}": item for inner, item in value.items()}
            else:
                self.stated[key] = value
        OPTIONS.check(len(self.stated))

    def each(self) -> dict[str, "Settings"]:
        """Return each setting by itself, under its key."""
        return {key: Settings({key: value}) for key, value in self.stated.items()}

    def scoped(self, scope: str) -> dict[str, Any]:
        prefix = f"{scope}."
        return {k[len(prefix) :]: v for k, v in self.stated.items() if k.startswith(prefix)}

    def options_for(self, cls: type[Plugin]) -> dict[str, Any]:
        """Return what applies to a plugin. The narrower scope wins."""
        options = cls._with_synonyms(dict(self.stated))
        for scope in _inherited_names(cls):
            options |= cls._with_synonyms(self.scoped(scope))
        return {key: value for key, value in options.items() if key in cls.model_fields}

    def unknown_keys(self, classes: Iterable[type[Plugin]], also: Iterable[str] = ()) -> list[str]:
        """Describe each key that none of these plugins has."""
        known = set(also)
        for cls in classes:
            prefixes = ["", *(f"{scope}." for scope in _inherited_names(cls))]
            known |= {prefix + option for prefix in prefixes for option in cls.model_fields}

        def alike(key: str) -> list[str]:
            return [other for other in known if ("." in other) == ("." in key)]

        unknown = (key for key in self.stated if key not in known)
        return [f"'{key}'. {did_you_mean(key, alike(key))}" for key in unknown]


def _inherited_names(cls: type[Plugin]) -> list[str]:
    return [vars(base)["name"] for base in reversed(cls.__mro__) if "name" in vars(base)]


@dataclass(frozen=True)
class Configured:
    system: System
    """With its idle options at their defaults."""
    reached_by: type[Plugin]
    """The class whose options a setting can give it."""
    own: list[str]
    """The options that its entry asks for."""
    idle: Idle


def with_carried_options(
    configure: Callable[[dict[str, Any]], System], usual: dict[str, Any], stated: dict[str, Any]
) -> System:
    """Configure a plugin with what `init=@RUN` carries over: above `usual`, below `stated`."""
    system = configure(usual | stated)
    fields = type(system).model_fields
    carried = {key: value for key, value in system.carried_options().items() if key in fields}
    if not carried:
        return system
    idle = configure(usual | carried | stated).idle_options()
    return configure(usual | {key: carried[key] for key in carried if key not in idle} | stated)


def without_idle(system: System, reached_by: type[Plugin], own: Iterable[str]) -> Configured:
    """Reset the idle options, so that they stay out of cache keys and records."""
    idle = {key: refusal(system, key, why) for key, why in idle_options_of(system).items()}
    given = {key: value for key, value in system if key in system.model_fields_set}
    if idle.keys() & given.keys():
        kept = {key: value for key, value in given.items() if key not in idle}
        system = registry.configure(type(system), kept)
    return Configured(system, reached_by, list(own), idle)


def asked_for(cls: type[Plugin], stated: Collection[str], skip_idle: bool) -> Collection[str]:
    """Return the options that an entry asks for. One that spells out all of them asks for none."""
    return [] if skip_idle or cls.model_fields.keys() <= set(stated) else stated


def idle_in_entries(plugins: Sequence[Configured], overrides: Settings) -> Idle:
    return {
        f"{key} of entry {at}": plugin.idle[key]
        for at, plugin in enumerate(plugins)
        for key in plugin.own
        if key in plugin.idle and key not in overrides.options_for(plugin.reached_by)
    }


def idle_in_settings(plugins: Sequence[Configured], settings: Settings) -> Idle:
    """Return the settings that are idle in every plugin that they reach."""
    idle: Idle = {}
    for key, setting in settings.each().items():
        reached = [
            (plugin, name) for plugin in plugins for name in setting.options_for(plugin.reached_by)
        ]
        if reached and all(name in plugin.idle for plugin, name in reached):
            errors = [plugin.idle[name] for plugin, name in reached]
            idle[key] = errors[0] if all(errors) else None
    return idle


def errors_in(idle: Mapping[str, str | None]) -> str:
    return "\n".join(dict.fromkeys(filter(None, idle.values())))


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
        namesakes = [plugin.cls for plugin in installed if plugin.cls.name == record.plugin]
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
