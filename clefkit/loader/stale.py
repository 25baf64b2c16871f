"""Refuses a live class whose files say something else than the code that would run.

The earlier code's results would otherwise be cached under the key of the edited files.
"""

import ast
import inspect
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache
from importlib.machinery import SourceFileLoader
from importlib.util import cache_from_source
from pathlib import Path
from types import ModuleType
from typing import Any

import psutil

from clefkit.errors import ClefkitError
from clefkit.loader.extraction import (
    has_plain_attributes,
    is_literal,
    literal,
    state_hash,
    written_literal,
)
from clefkit.loader.history import (
    changed_names,
    functions_of,
    global_names,
    history_of,
    were_compiled_from,
)
from clefkit.loader.importing import import_source, imports_behind
from clefkit.loader.source import Source, imported_from, module_name, parsed, run_at_import
from clefkit.loader.watching import Import, import_of

_EMPTY = ("[]", "{}", "set([])")
_REMEDY = "Reload it and repeat each import from it, or restart Python."


def refuse_if_stale(source: Source, cls: type) -> None:
    modules, imports = _modules(source, cls), live_imports(source, cls)
    refuse_other_code(source, cls)
    for file, record in imports.items():
        _replay(source, file, modules[file], record)
        for read in (read for read in record.reads.values() if read.has_changed):
            raise ClefkitError(
                f"{read.path} has changed since {modules[file].__file__} read it, so its earlier "
                "content would be used. Reload that module and repeat each import from it, or "
                "restart Python."
            )
    _refuse_earlier_imports(source, cls, imports)
    _refuse_changed_values(source, modules)
    _refuse_changed_settings(source, modules, cls)


def refuse_other_code(source: Source, cls: type) -> None:
    """Refuse if a module that has been imported was not compiled from the source's text."""
    modules, namespace = _modules(source, cls), _namespace(cls)
    # After a reload, a name that was imported earlier still holds the old function.
    words = set(re.findall(r"\w+", source.files[source.file].decode(errors="replace")))
    values = [namespace[word] for word in words if word in namespace]
    values += [value for module in modules.values() for value in vars(module).values()]
    codes = [function.__code__ for value in values for function in functions_of(value)]
    for file, module in modules.items():
        path = str(module.__file__)
        record, edited = import_of(path), _modified(Path(path))
        # Another loader, such as pytest's, may rewrite the code. Then only the file's time tells.
        code = record.code if record and type(module.__loader__) is SourceFileLoader else None
        may_be_older = edited > _process_start() and not (record and record.is_patched)
        own = [code for code in codes if may_be_older and code.co_filename == path]
        is_later = record and not code and edited > record.time
        if is_later or not were_compiled_from(filter(None, [code, *own]), source.files[file]):
            # After an edit of the same size within a second, a reload would use the old bytecode.
            with suppress(OSError):
                Path(cache_from_source(path)).unlink()
            raise ClefkitError(
                f"{path} has changed since Python imported it, so its earlier code would run. "
                + _REMEDY
            )


def live_imports(source: Source, cls: type) -> dict[str, Import]:
    """Return the record of each of the source's modules that Python has imported."""
    records = {
        file: import_of(str(module.__file__)) for file, module in _modules(source, cls).items()
    }
    return {file: record for file, record in records.items() if record}


def _modules(source: Source, cls: type) -> dict[str, ModuleType]:
    names = {file: module_name(file) for file in source.paths}
    names |= {source.file: cls.__module__} if source.root else {}
    found = {file: sys.modules.get(name) for file, name in names.items()}
    return {
        file: module
        for file, module in found.items()
        if module and getattr(module, "__file__", None)
    }


def _namespace(cls: type) -> Mapping[str, Any]:
    return vars(module) if (module := sys.modules.get(cls.__module__)) else {}


def _replay(source: Source, file: str, module: ModuleType, record: Import) -> None:
    """Learn what a module read before clefkit was imported, by importing a second copy of it."""
    nodes = run_at_import(parsed(source.files[file]))
    if not any(isinstance(node, ast.Call) and node.lineno < record.unseen_lines for node in nodes):
        return
    record.unseen_lines = 0
    with suppress(ClefkitError):  # A module that cannot be imported twice stays unknown.
        again = _import_again(source, file)
        live = vars(module)
        plain = [key for key, value in vars(again).items() if key[:2] != "__" and is_literal(value)]
        differs = any(not _is_alike(live.get(key), vars(again)[key]) for key in plain)
        for path, read in imports_behind(again.__name__)[file].reads.items():
            is_stale = _modified(path) > (_process_start() if differs else record.time)
            record.reads.setdefault(path, replace(read, digest="unknown") if is_stale else read)


def _import_again(source: Source, file: str) -> ModuleType:
    return import_source(replace(source, file=file, root=source.paths[file].parent))


def _refuse_earlier_imports(source: Source, cls: type, imports: Mapping[str, Import]) -> None:
    """Refuse what still holds the values that a module had before it was edited and reloaded."""

    def is_outdated(module: str, since: int) -> bool:
        record = by_module.get(module)
        changed = any(record.changed_since(since) for record in imports.values())
        return bool(record and record.time > since and changed)

    by_module = {module_name(file): record for file, record in imports.items()}
    for base in (parent for parent in cls.__mro__ if is_outdated(parent.__module__, 0)):
        if _namespace(base).get(base.__qualname__, base) is not base:
            raise ClefkitError(
                f"{cls.__name__} inherits from {base.__name__} as it was before {base.__module__} "
                f"was reloaded. Define or import {cls.__name__} again, or restart Python."
            )
    modules = _modules(source, cls)
    for file in dict.fromkeys([source.file, *imports]):
        record = imports.get(file)
        namespace = vars(modules[file]) if file in modules else _namespace(cls)
        used = global_names(record.code, "LOAD_NAME") if record and record.code else ()
        for name, module, attribute in _imported_names(file, source.files[file]):
            if is_outdated(module, record.time if record else 0):
                value = namespace.get(name)
                now = vars(sys.modules[module]).get(attribute) if attribute else value
                if name in used or not _is_alike(value, now):
                    place = modules[file].__file__ if record else cls.__name__
                    remedy = _REMEDY if record else "Repeat each import from it, or restart Python."
                    raise ClefkitError(
                        f"{place} uses {name} as it was before {module} was reloaded. {remedy}"
                    )


def _imported_names(file: str, text: bytes) -> Iterator[tuple[str, str, str | None]]:
    """Yield each name that importing a file binds, its module, and its name there if it has one."""
    for node in run_at_import(parsed(text)):
        if isinstance(node, ast.Import):
            yield from ((a.asname or a.name.partition(".")[0], a.name, None) for a in node.names)
        elif isinstance(node, ast.ImportFrom) and (parent := imported_from(node, file)):
            names = [(alias.asname or alias.name, alias.name) for alias in node.names]
            if names == [("*", "*")] and parent in sys.modules:
                names = [(name, name) for name in vars(sys.modules[parent]) if name[0] != "_"]
            for name, attribute in names:
                is_module = f"{parent}.{attribute}" in sys.modules
                yield (
                    (name, f"{parent}.{attribute}", None)
                    if is_module
                    else (name, parent, attribute)
                )


def _is_alike(old: object, new: object) -> bool:
    """Compare two versions of a value. The bodies of functions are compared with their file."""
    if is_literal(old) and is_literal(new):
        return literal(old) == literal(new)
    if inspect.isclass(old) and inspect.isclass(new):
        plain = [key for key, value in vars(new).items() if is_literal(value) and key[:2] != "__"]
        functions = zip(functions_of(old), functions_of(new), strict=False)
        return all(_is_alike(vars(old).get(key), vars(new)[key]) for key in plain) and all(
            _is_alike(*pair) for pair in functions
        )
    if inspect.isfunction(old) and inspect.isfunction(new):
        return _defaults(old) == _defaults(new)
    return old is new or bool(functions_of(old) and functions_of(new))


def _defaults(function: Any) -> list[str]:
    values = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    return [literal(value) for value in values if is_literal(value)]


def _refuse_changed_values(source: Source, modules: Mapping[str, ModuleType]) -> None:
    """Refuse a plain value that was changed from outside, as by `mine.SIZES["a"] = 2`."""
    changeable = {name for text in source.files.values() for name in _changeable_names(text)}
    for file, module in modules.items():
        stores = Counter([*_assigned_names(source.files[file]), *changeable])
        tree = parsed(source.files[file])
        if changed := set(_changed_constants(tree, module, stores)):
            with suppress(ClefkitError):  # Importing the module may be what changes them.
                changed -= set(_changed_constants(tree, _import_again(source, file), stores))
        for name, written, live in sorted(changed):
            raise ClefkitError(
                f"{module.__file__} says {name} = {written[:80]}, but in Python it is {live[:80]}. "
                "Fits are cached by the file's text, so reload the file, or make that value an "
                "option."
            )


def _refuse_changed_settings(source: Source, modules: Mapping[str, ModuleType], cls: type) -> None:
    """Refuse a computed value, such as a loaded configuration, that the running script changed.

    Only a second import tells what it was, so that is done only for the names that the script sets.
    """
    if not modules:
        return

    def set_in(*trees: ast.AST) -> list[list[str]]:
        return [name.split(".") for name in changed_names(*trees) if not name.startswith("self.")]

    own = {parts[-1] for parts in set_in(*(parsed(source.files[file]) for file in modules))}
    script = set_in(*history_of(cls, vars(sys.modules["__main__"])))
    suspects = {part for parts in script for part in parts} - own

    def state(value: object) -> str:
        if not has_plain_attributes(value):
            return state_hash(value)
        return state_hash({key: item for key, item in vars(value).items() if key not in own})

    for file, module in modules.items():
        for name in sorted(suspects.intersection(_assigned_names(source.files[file]))):
            live = vars(module).get(name)
            if live is None or inspect.ismodule(live) or callable(live):
                continue
            if state(live) != state(vars(_import_again(source, file)).get(name)):
                raise ClefkitError(
                    f"{name} has been changed since {module.__file__} set it. Fits are cached by "
                    "the files' text, so reload the file, or make that value an option."
                )


@cache
def _assigned_names(text: bytes) -> list[str]:
    found = []
    for node in ast.walk(parsed(text)):
        match node:
            case ast.Name(name, ast.Store()):
                found.append(name)
            case ast.alias(name, alias):
                found.append(alias or name)
    return found


@cache
def _changeable_names(text: bytes) -> set[str]:
    """Return the attributes that the code sets, and as `NAME[]` what it may change in place."""
    attributes = set()
    handed: list[ast.expr | None] = []
    for node in ast.walk(parsed(text)):
        match node:
            case ast.Attribute(_, name, ast.Store()):
                attributes.add(name)
            case ast.Call(_, arguments):
                handed += arguments
            case ast.Assign(_, value) | ast.Return(value) | ast.keyword(_, value):
                handed.append(value)
    names = [
        ast.unparse(argument)
        for argument in handed
        if isinstance(argument, ast.Name | ast.Attribute)
    ]
    names += changed_names(parsed(text))
    return attributes | {f"{name.rpartition('.')[2]}[]" for name in names}


def _changed_constants(
    scope: ast.Module | ast.ClassDef, owner: object, stores: Mapping[str, int]
) -> Iterable[tuple[str, str, str]]:
    """Yield name, written and live value. What the code itself may change is left out."""
    for node in scope.body:
        match node:
            case ast.ClassDef(name) if inspect.isclass(inner := vars(owner).get(name)):
                yield from _changed_constants(node, inner, stores)
            case ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name)) if stores[name] == 1:
                written, live = written_literal(node), vars(owner).get(name, ...)
                if isinstance(live, list | dict | set):
                    # One that starts empty is there to be filled.
                    written = None if stores[f"{name}[]"] or written in _EMPTY else written
                if written and is_literal(live) and literal(live) != written:
                    yield name, written, literal(live)


def _modified(path: Path) -> int:
    return path.stat().st_mtime_ns if path.exists() else 0


@cache
def _process_start() -> int:
    return int(psutil.Process().create_time() * 1e9)
