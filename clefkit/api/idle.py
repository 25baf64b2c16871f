"""Decides which of a plugin's options are idle: those that have no effect, given the others."""

import inspect
from collections.abc import Iterable, Iterator
from itertools import takewhile
from types import CodeType, FunctionType
from typing import Any

from clefkit.api.plugin import Plugin

_OFF = (None, 0, 1, (), "none", "auto")


def idle_options_of(plugin: Plugin) -> dict[str, str]:
    """Return `plugin.idle_options()`, less the inherited options that its author's code reads.

    A subclass may put an inherited option to a use of its own, as `focal_gamma` in its own loss.
    """
    fields = type(plugin).model_fields
    unaware = takewhile(lambda cls: "idle_options" not in vars(cls), _authors_classes(plugin))
    read = names_in(unaware)
    return {
        key: why
        for key, why in plugin.idle_options().items()
        if key in fields and key not in read and not fields[key].is_required()
    }


def replaces(plugin: Plugin, method: str, *helpers: str) -> bool:
    """Say whether the author overrides a method, and calls neither clefkit's nor its `helpers`."""
    classes = _authors_classes(plugin, bundled=True)
    overrides = any(method in vars(cls) for cls in classes)
    return overrides and names_in(classes).isdisjoint((method, *helpers))


def used_options(plugin: Plugin) -> dict[str, Any]:
    """Return the JSON values of the options that have an effect."""
    return plugin.model_dump(mode="json", exclude=set(idle_options_of(plugin)))


def in_effect(plugin: Plugin, key: str) -> Any:
    """Return an inherited option's value, or None if it is idle or means something else here."""
    return (
        None if key in plugin._hidden or key in idle_options_of(plugin) else dict(plugin).get(key)
    )


def refusal(plugin: Plugin, key: str, why: str) -> str | None:
    """Return the error for stating an idle option, unless its value asks for nothing else.

    That is so for the value that it carries over anyway, and for a default that means "off", as in
    `rotate=0` or `beams=1`.
    """
    value, carried = getattr(plugin, key), plugin.carried_options()
    having = (getattr(cls, "model_fields", {}) for cls in type(plugin).__mro__)
    defaults = [fields[key].default for fields in having if key in fields]
    harmless = value == carried[key] if key in carried else value in _OFF and value in defaults
    return None if harmless else f"The {plugin.kind} '{plugin.name}': {key} {why}."


def _authors_classes(plugin: Plugin, *, bundled: bool = False) -> list[type]:
    """Return the plugin's classes from outside the core. Bundled ones count only if asked."""
    shared = {_package(cls) for cls in Plugin.__mro__} | (set() if bundled else {"clefkit_plugins"})
    return [cls for cls in type(plugin).__mro__ if _package(cls) not in shared]


def _package(value: Any) -> str:
    return str(value.__module__).partition(".")[0]


def names_in(classes: Iterable[type]) -> set[str]:
    """Return the attributes and globals that these classes name, and their package's helpers."""
    names: set[str] = set()
    pending: list[Any] = list(classes)
    seen = set()
    while pending:
        if (value := pending.pop()) in seen:
            continue
        seen.add(value)
        for function in _functions(value):
            names |= (own := set(_names(function.__code__)))
            helpers = map(function.__globals__.get, own)
            pending += [
                helper
                for helper in helpers
                if isinstance(helper, type | FunctionType) and _package(helper) == _package(value)
            ]
    return names


def _functions(value: Any) -> Iterator[FunctionType]:
    for member in vars(value).values() if isinstance(value, type) else [value]:
        for holder in ("fget", "func", "__func__", "__wrapped__"):
            if inspect.getattr_static(member, holder, None):
                member = getattr(member, holder)
        if isinstance(member, FunctionType):
            yield member


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
