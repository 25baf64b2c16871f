"""Finds plugins through entry points or in local files, and makes them from SPECs."""

import inspect
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar, cast

import pluggy
from pydantic import ValidationError

from clefkit.api import Captioner, Edition, Ensembler, Metric, Plugin, PostProcessor, Tagger, hooks
from clefkit.api.idle import idle_options_of, refusal
from clefkit.errors import ClefkitError, UsageError, did_you_mean
from clefkit.loader.classes import is_superseded, register
from clefkit.loader.declarations import check_declarations
from clefkit.loader.origins import Origin, load_class, require_pickles
from clefkit.loader.presets import preset_of
from clefkit.loader.spec import Spec, format_value, parse_spec, split_file_name

P = TypeVar("P", bound=Plugin)

# Two entry-point groups, so that scoring a file imports no tagger or captioner.
_GROUPS: Mapping[str, tuple[type[Plugin], ...]] = {
    "clefkit.systems": (Tagger, Captioner, Ensembler, PostProcessor),
    "clefkit.scoring": (Metric, Edition),
}
GROUP_OF_KIND = {base.kind: group for group, bases in _GROUPS.items() for base in bases}
_NAME = re.compile(r"[A-Za-z0-9][\w-]*")
_LONGEST_SHOWN = 300


@dataclass(frozen=True)
class InstalledPlugin:
    """A plugin class, and the package that announced it."""

    cls: type[Plugin]
    package: str
    version: str

    @property
    def preset_of(self) -> str | None:
        """The name of the installed plugin that this one only gives other defaults."""
        base = preset_of(self.cls, [plugin.cls for plugin in installed(self.cls.kind)])
        return base.name if base else None


@dataclass(frozen=True)
class BrokenPlugin:
    """An entry point, class or name that cannot be used, and why."""

    name: str
    package: str
    error: str


@dataclass(frozen=True)
class Catalogue:
    plugins: tuple[InstalledPlugin, ...]
    broken: tuple[BrokenPlugin, ...]


def list_plugins() -> Catalogue:
    """Return the installed plugins. Load failures and name clashes are listed under `broken`."""
    catalogues = [_load_group(group) for group in _GROUPS]
    kinds = list(GROUP_OF_KIND)
    plugins = sorted(
        (plugin for catalogue in catalogues for plugin in catalogue.plugins),
        key=lambda plugin: (kinds.index(plugin.cls.kind), plugin.cls.name),
    )
    broken = [fault for catalogue in catalogues for fault in catalogue.broken]
    for plugin in plugins:
        try:
            find(plugin.cls.kind, plugin.cls.name)
        except ClefkitError as clash:
            broken.append(BrokenPlugin(plugin.cls.name, plugin.package, str(clash)))
    return Catalogue(tuple(plugins), tuple(broken))


def recipe_folders() -> list[Path]:
    """Return the folders of the packages in the entry-point group `clefkit.recipes`."""
    folders: list[Path] = []
    for entry in entry_points(group="clefkit.recipes"):
        try:
            package = find_spec(entry.module)
        except Exception:  # A broken package must not hide the recipes of the others.
            continue
        folders += map(Path, (package and package.submodule_search_locations) or ())
    return folders


def recipes() -> dict[str, list[Path]]:
    """Return each recipe name's TOML files."""
    found: dict[str, list[Path]] = {}
    for folder in recipe_folders():
        for file in sorted(folder.glob("*.toml")):
            found.setdefault(file.stem, []).append(file)
    return found


def installed(kind: str) -> list[InstalledPlugin]:
    if any(is_superseded(entry.cls) for entry in _load_group(GROUP_OF_KIND[kind]).plugins):
        _load_group.cache_clear()
    return [entry for entry in _load_group(GROUP_OF_KIND[kind]).plugins if entry.cls.kind == kind]


def find(kind: str, name: str) -> InstalledPlugin:
    candidates = installed(kind)
    matches = [plugin for plugin in candidates if plugin.cls.name == name]
    if len(matches) > 1:
        packages = " and ".join(sorted(f"'{plugin.package}'" for plugin in matches))
        raise ClefkitError(
            f"The {kind} '{name}' comes from both {packages}. Rename or uninstall one."
        )
    if not matches:
        hint = did_you_mean(name, (plugin.cls.name for plugin in candidates))
        if Path(name).suffix.lower() in (".npz", ".csv"):
            hint = f"To make that file a member, write @{name}."
        failures = "".join(
            f"\n'{fault.name}' of the package '{fault.package}' failed to load: {fault.error}"
            for fault in _load_group(GROUP_OF_KIND[kind]).broken
        )
        raise UsageError(f"No {kind} is called '{name}'. {hint}{failures}")
    return matches[0]


def resolve(kind: str, spec: Spec, origins: Sequence[Origin] = ()) -> type[Plugin]:
    """Return the class that a SPEC names. Unlike `find`, this runs a file that it names.

    `origins` are those of the options that the SPEC may have been taken from.
    """
    if spec.cls is None and not split_file_name(spec.name)[0]:
        return find(kind, spec.name).cls
    cls = spec.cls or load_class(spec.name, kind, origins)
    if (found := getattr(cls, "kind", kind)) != kind:
        raise UsageError(f"{cls.__name__} cannot be the {kind}: its kind is {found}.")
    if spec.cls and all(entry.cls is not cls for entry in installed(kind)):
        register(cls)
    if reason := why_unusable(cls, GROUP_OF_KIND[kind]):
        raise UsageError(f"{cls.__name__} cannot be the {kind}: {reason}.")
    return cls


def create(kind: str, spec: str | Spec | Plugin, origins: Sequence[Origin] = ()) -> Any:
    parsed = spec if isinstance(spec, Spec) else parse_spec(spec)
    plugin = configure(resolve(kind, parsed, origins), parsed.options)
    check_declarations(plugin)
    for option in plugin.pickle_options if isinstance(plugin, Metric) else ():
        if path := getattr(plugin, option):
            require_pickles(parsed.options.get(option), Path(path), origins)
    idle = {key: why for key, why in idle_options_of(plugin).items() if key in parsed.options}
    if errors := [error for key, why in idle.items() if (error := refusal(plugin, key, why))]:
        raise UsageError("\n".join(errors))
    return plugin


def configure(cls: type[P], options: Mapping[str, Any]) -> P:
    """Make a plugin with these options, or raise a `UsageError` that lists every invalid one."""
    try:
        return cls.model_validate(dict(options))
    except ValidationError as error:
        raise UsageError("\n".join(_explain(cls, options, error))) from None


def _explain(cls: type[Plugin], given: Mapping[str, Any], error: ValidationError) -> Iterator[str]:
    # A union reports once for each alternative; the user needs one line for each option.
    reasons: dict[str, list[str]] = {}
    for detail in error.errors():
        key = str(detail["loc"][0]) if detail["loc"] else ""
        reason = detail["msg"].removeprefix("Value error, ").removeprefix("Input ")
        reasons.setdefault(key, []).append(reason)
    who = f"The {cls.kind} '{cls.name}'"
    for key, messages in reasons.items():
        reason = "; or it ".join(dict.fromkeys(messages))
        if not key:
            yield f"{who}: {reason}."
        elif key not in cls.model_fields:
            yield f"{who} has no option '{key}'. {did_you_mean(key, cls.model_fields)}"
        elif key not in given:
            yield f"{who} needs the option '{key}', as in {cls.name}:{key}=VALUE."
        else:
            value = format_value(given[key])
            shown = value if len(value) <= _LONGEST_SHOWN else f"{value[:_LONGEST_SHOWN]}..."
            yield f"{who} cannot take {key}={shown}: {reason}."


@cache
def _load_group(group: str) -> Catalogue:
    # pluggy's own loader would stop at the first broken entry point, and skip repeated names.
    plugins: list[InstalledPlugin] = []
    broken: list[BrokenPlugin] = []
    for entry in entry_points(group=group):
        package, version = (entry.dist.name, entry.dist.version) if entry.dist else ("?", "?")
        try:
            classes = _announced_by(entry)
        except (Exception, SystemExit) as error:
            broken.append(BrokenPlugin(entry.value, package, f"{type(error).__name__}: {error}"))
            continue
        for cls in classes:
            if reason := why_unusable(cls, group):
                broken.append(BrokenPlugin(getattr(cls, "__name__", repr(cls)), package, reason))
            elif all(cls is not known.cls for known in plugins):
                plugins.append(InstalledPlugin(cast(type[Plugin], cls), package, version))
    return Catalogue(tuple(plugins), tuple(broken))


def _announced_by(entry: EntryPoint) -> list[object]:
    manager = pluggy.PluginManager(hooks.PROJECT)
    manager.add_hookspecs(hooks)
    manager.register(entry.load())
    announcements = manager.hook.clefkit_plugins()
    if not announcements:
        raise LookupError("it has no `clefkit_plugins` function, marked @hookimpl, giving classes")
    return [cls for classes in announcements for cls in classes]


def why_unusable(cls: object, group: str) -> str | None:
    if not (inspect.isclass(cls) and issubclass(cls, Plugin) and hasattr(cls, "kind")):
        return "it is not a subclass of one of the six kinds in clefkit.api"
    if (expected := GROUP_OF_KIND.get(cls.kind)) != group:
        return f"a {cls.kind} belongs in the entry-point group '{expected}'"
    if unset := sorted(name for name in cls.__class_vars__ if not hasattr(cls, name)):
        return f"it does not set {', '.join(unset)}"
    if "name" in cls.model_fields or not _NAME.fullmatch(str(cls.name)):
        return "its name must be a class variable of letters, digits, '-' and '_'"
    if inspect.isabstract(cls):
        return f"it does not define {', '.join(sorted(cls.__abstractmethods__))}"
    return None
