"""The page of the bundled plugins and recipes."""

from collections.abc import Mapping, Sequence
from importlib.metadata import distribution
from pathlib import Path
from typing import TypeAlias

import clefkit_plugins.recipes
from clefkit.api import Edition, Metric, Plugin
from clefkit.loader.registry import GROUP_OF_KIND
from generator.markup import blocks, code, fenced, link, prose, summary, table
from generator.options import Option, declared_by, option_table, options_of

Groups: TypeAlias = Mapping[type[Plugin], Mapping[str, Option]]

# A smaller group costs the reader a jump and saves little, so its options stand with each plugin.
_LEAST_PLUGINS, _LEAST_OPTIONS = 4, 2

_OPENING = """\
# Plugins

Every bundled plugin and recipe. Give options in a SPEC, as in `cnn:lr=1e-4,hidden=1024,512`.
`clefkit plugins list` and `clefkit plugins show NAME` also cover the plugins that you installed.

A plugin's section has its own options, and links to the [shared options](#shared-options) that it
takes. Changing an option of a run's stage fits that stage again, unless the option says what it
redoes: *prediction* keeps the fitted model, *decision* also keeps the scores, and *nothing* marks
an option that changes no result."""


def page() -> str:
    plugins = _bundled()
    groups = _shared_groups(plugins)
    parts = [_OPENING]
    for kind in GROUP_OF_KIND:
        of_kind = [cls for cls in plugins if cls.kind == kind]
        index = [(link(cls.name), summary(cls.__doc__)) for cls in of_kind]
        parts += [f"## {kind.capitalize()}s", table(("Name", "What it is"), index)]
        parts += [_section(cls, plugins, groups) for cls in of_kind]
    parts += ["## Shared options", "A plugin's own section says where its defaults differ."]
    for group, options in groups.items():
        parts += [f"### {group.__name__}", prose(group.__doc__), option_table(options)]
    return blocks(*parts, _recipes())


def _bundled() -> list[type[Plugin]]:
    """Return the plugins that clefkit itself announces. No other package's are loaded."""
    entries = distribution("clefkit").entry_points
    modules = [entry.load() for entry in entries if entry.group in GROUP_OF_KIND.values()]
    return [cls for module in modules for cls in module.clefkit_plugins()]


def _shared_groups(plugins: Sequence[type[Plugin]]) -> Groups:
    bases = {base for cls in plugins for base in cls.__mro__ if issubclass(base, Plugin)}
    return {
        base: options
        for base in sorted(bases - {*plugins}, key=lambda base: base.__name__)
        if sum(issubclass(cls, base) for cls in plugins) >= _LEAST_PLUGINS
        and len(options := declared_by(base)) >= _LEAST_OPTIONS
    }


def _section(cls: type[Plugin], plugins: Sequence[type[Plugin]], groups: Groups) -> str:
    parent = next((base for base in cls.__mro__[1:] if base in plugins), None)
    sources = {link(base.__name__): groups[base] for base in cls.__mro__ if base in groups}
    if parent and issubclass(parent, Plugin):
        sources = {link(parent.name): options_of(parent)}
    own: dict[str, Option] = {}
    shared: dict[str, list[str]] = {source: [] for source in sources}
    defaults = []
    for key, option in (declared_by(cls) | options_of(cls)).items():
        if source := _source_of(key, option, sources):
            shared[source].append(code(key))
            if sources[source][key].default != option.default:
                defaults.append((code(key), option.default))
        else:
            own[key] = option
    listed = "\n".join(f"- {source}: {', '.join(keys)}" for source, keys in shared.items() if keys)
    if parent and listed:
        taken = f"It takes the options of {next(iter(sources))}."
    else:
        taken = listed and f"It takes these shared options:\n\n{listed}"
    return blocks(
        f"### {cls.name}",
        prose(cls.__doc__),
        _metric_facts(cls) if issubclass(cls, Metric) else "",
        _edition_rules(cls) if issubclass(cls, Edition) else "",
        option_table(own),
        taken,
        table(("Option", f"Default in `{cls.name}`"), defaults),
    )


def _source_of(key: str, option: Option, sources: Mapping[str, Mapping[str, Option]]) -> str | None:
    """Return the first source that states the option as it is, or else but for its default."""
    stated = {source: options[key] for source, options in sources.items() if key in options}
    same = [source for source, other in stated.items() if other == option]
    alike = [source for source, other in stated.items() if other[1:] == option[1:]]
    return next(iter(same + alike), None)


def _metric_facts(cls: type[Metric]) -> str:
    needs = {
        "a model or a download": not cls.cheap,
        "the images": cls.needs_images,
        "the concepts' names": cls.needs_names,
        "the manual gold labels": cls.manual_gold,
    }
    needed = ", and ".join(what for what, is_needed in needs.items() if is_needed)
    return f"Task: {cls.task}." + (f" It needs {needed}." if needed else "")


def _edition_rules(cls: type[Edition]) -> str:
    rows = [
        (code(f"{part}.{key}"), _rule(value))
        for part in ("concepts", "captions", "submission", "layout")
        for key, value in vars(getattr(cls, part)).items()
        if value not in ((), {}, "")
    ]
    legend = "[`Edition`](python/api.md#class-edition) explains these rules."
    return blocks(legend, table(("Rule", "Value"), rows))


def _rule(value: object) -> str:
    if isinstance(value, Mapping):
        return "; ".join(f"{key}: {_rule(inner)}" for key, inner in value.items())
    if isinstance(value, tuple):
        return ", ".join(map(_rule, value))
    if isinstance(value, str) and " " in value:
        return prose(value)
    return code(str(value).replace("\t", r"\t"))


def _recipes() -> str:
    folder = Path(clefkit_plugins.recipes.__file__).parent
    parts = ["## Recipes", "Build one with `clefkit run build --recipe NAME`."]
    for file in sorted(folder.glob("*.toml")):
        parts += [f"### {file.stem}", fenced("toml", file.read_text(encoding="utf-8"))]
    parts += ["## Ladders", "These are the systems that `clefkit run auto` tries."]
    for file in sorted(folder.glob("ladders/*.toml")):
        parts += [f"### Ladder for {file.stem}", fenced("toml", file.read_text(encoding="utf-8"))]
    return blocks(*parts)
