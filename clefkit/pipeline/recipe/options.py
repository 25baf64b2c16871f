"""Gives a plugin its options from all their sources, and finds those that were stated in vain."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from clefkit import registry
from clefkit.api import Plugin
from clefkit.api.idle import idle_options_of, refusal
from clefkit.api.systems import System
from clefkit.pipeline.recipe.settings import Settings

Idle = dict[str, str | None]
"""The stated options that have no effect, each with its error, or None if it is harmless."""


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
    """What `init=@RUN` carries over wins over the `usual` options, and loses to the `stated`."""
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
    """A setting is idle only if it is so in every plugin that it reaches."""
    idle: Idle = {}
    for key, setting in settings.each().items():
        reached = [(one, name) for one in plugins for name in setting.options_for(one.reached_by)]
        if reached and all(name in one.idle for one, name in reached):
            errors = [one.idle[name] for one, name in reached]
            idle[key] = errors[0] if all(errors) else None
    return idle


def errors_in(idle: Mapping[str, str | None]) -> str:
    return "\n".join(dict.fromkeys(filter(None, idle.values())))
