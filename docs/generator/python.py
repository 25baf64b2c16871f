"""The pages of the Python API: an index, a page for each public module, and the related types."""

import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from importlib import import_module

import griffe

from generator.definitions import (
    constructor,
    docstring,
    members,
    plugin_class,
    signature,
    types_named,
)
from generator.markup import anchor, blocks, code, fenced, prose, summary, table
from generator.options import declared_by, option_table

_MODULES = ("clefkit", "clefkit.api", "clefkit.nn", "clefkit.testing")
# A class or an alias, but no constant, function or type variable.
_TYPE_NAME = re.compile(r"_?[A-Z]+[a-z]\w*")

_OPENING = """\
# Python API

Every public name, by the module to import it from. All other modules are private.
[Related types](python/related.md) has the base classes and results that these names lead to."""

_RELATED = """\
# Related types

The [public names](../python.md) inherit from these types, take them or return them. Use their
members, but do not import them: the modules that define them are private."""


def pages(package: griffe.Module) -> dict[str, str]:
    public = {module: _public(package, module) for module in _MODULES}
    related = _related([found for names in public.values() for found in names])
    homes = {_file(module): names for module, names in public.items()} | {"related.md": related}
    # A name that two modules offer is described on the first one's page.
    urls = {
        definition.path: f"{file}#{anchor(_heading(definition))}"
        for file, definitions in reversed(homes.items())
        for definition in definitions
    }
    openings, index = {"related.md": _RELATED}, [_OPENING]
    for module, names in public.items():
        about = prose(import_module(module).__doc__)
        openings[_file(module)] = blocks(f"# {module}", about)
        rows = [
            (f"[`{name.name}`](python/{urls[name.path]})", summary(docstring(name)))
            for name in names
        ]
        index += [f"## {module}", about, table(("Name", "What it is"), rows)]
    return {"python.md": blocks(*index)} | {
        f"python/{file}": blocks(openings[file], *(_section(name, file, urls) for name in names))
        for file, names in homes.items()
    }


def _file(module: str) -> str:
    return f"{module.rpartition('.')[2]}.md"


def _public(package: griffe.Module, module: str) -> list[griffe.Object]:
    names = import_module(module).__all__
    return _by_name([package.modules_collection[f"{module}.{name}"].final_target for name in names])


def _by_name(definitions: Sequence[griffe.Object]) -> list[griffe.Object]:
    return sorted(definitions, key=lambda found: (found.name.lower(), found.path))


def _related(public: Sequence[griffe.Object]) -> list[griffe.Object]:
    """Return the types that the public names lead to, directly or through one another."""
    found = list(public)
    for definition in found:  # The list grows on the way.
        found += [named for named in _own_types(definition) if named not in found]
    return _by_name(found[len(public) :])


def _own_types(definition: griffe.Object) -> list[griffe.Object]:
    """Return clefkit's classes and type aliases that a definition names, each once."""
    paths = [path for path in types_named(definition) if path.startswith("clefkit.")]
    named = [definition.modules_collection[path] for path in paths]
    targets = [found.final_target if found.is_alias else found for found in named]
    return [
        target
        for target in dict.fromkeys(targets)
        if target is not definition and _TYPE_NAME.fullmatch(target.name)
    ]


def _heading(definition: griffe.Object) -> str:
    # Anchors ignore case, and `report` returns a `Report`.
    return f"class {definition.name}" if definition.is_class else definition.name


def _section(definition: griffe.Object, file: str, urls: Mapping[str, str]) -> str:
    heading = f"## {_heading(definition)}"
    if not urls[definition.path].startswith(f"{file}#"):
        return blocks(heading, f"See [`{definition.name}`]({urls[definition.path]}).")
    links = [
        f"[`{named.name}`]({urls[named.path].removeprefix(file)})"
        for named in _own_types(definition)
    ]
    return blocks(
        heading,
        fenced("python", signature(definition)),
        prose(docstring(definition)),
        f"See also: {', '.join(links)}." if links else "",
        *(_class_body(definition) if isinstance(definition, griffe.Class) else ()),
    )


def _class_body(cls: griffe.Class) -> Iterator[str]:
    if init := constructor(cls):
        yield prose(docstring(init))
    if plugin := plugin_class(cls):
        yield option_table(declared_by(plugin))
    shown = members(cls)
    yield "\n".join(_attribute(member) for member in shown if member.is_attribute).strip()
    for member in shown:
        if not member.is_attribute:
            name = member.name.replace("__", r"\_\_")
            yield f"### {cls.name}.{name}"
            yield blocks(fenced("python", signature(member)), prose(docstring(member)))


def _attribute(attribute: griffe.Object) -> str:
    text = textwrap.indent(prose(docstring(attribute)), "    ").lstrip()
    item = f"- {code(signature(attribute))}" + (f": {text}" if text else "")
    return f"{item}\n" if "\n\n" in item else item
