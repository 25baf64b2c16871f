"""Refuses a live class whose files say something else than the code that would run.

The earlier code's results would otherwise be cached under the key of the edited files.
"""

import ast
import inspect
import re
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from clefkit.errors import ClefkitError
from clefkit.local.bytecode import were_compiled_from
from clefkit.local.literals import is_literal, literal, written_literal
from clefkit.local.source import Source, module_name


def refuse_if_stale(source: Source, namespace: Mapping[str, Any]) -> None:
    """`namespace` is that of the module, script or notebook that defines the class."""
    modules = {file: one for file in source.files if (one := sys.modules.get(module_name(file)))}
    # After a reload, a name that was imported earlier still holds the old function.
    words = set(re.findall(r"\w+", source.files[source.file].decode(errors="replace")))
    values = [namespace[word] for word in words if word in namespace]
    values += [value for module in modules.values() for value in vars(module).values()]
    trees = {}
    started = psutil.Process().create_time()
    for file, module in modules.items():
        path, text = getattr(module, "__file__", None) or "", source.files[file]
        if not Path(path).is_file():
            continue
        if Path(path).stat().st_mtime > started and not were_compiled_from(values, path, text):
            raise ClefkitError(
                f"{path} has changed since Python imported it, so its earlier code would run. "
                "Reload it and repeat each import from it, or restart Python."
            )
        with suppress(SyntaxError, ValueError):
            trees[module] = ast.parse(text)
    stores = Counter(name for tree in trees.values() for name in _assigned_names(tree))
    for module, tree in trees.items():
        for name, written, live in _changed_constants(tree, module, stores):
            raise ClefkitError(
                f"{module.__file__} says {name} = {written}, but in Python it is {live}. Fits are "
                "cached by the file's text, so reload the file, or make that value an option."
            )


def _assigned_names(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        match node:
            case ast.Name(name, ast.Store()) | ast.Attribute(_, name, ast.Store()):
                yield name
            case ast.alias(name, alias):
                yield alias or name


def _changed_constants(
    scope: ast.Module | ast.ClassDef, owner: object, stores: Mapping[str, int]
) -> Iterator[tuple[str, str, str]]:
    """Yield name, written and live value. Lists, dicts and names assigned twice may differ."""
    for node in scope.body:
        match node:
            case ast.ClassDef(name) if inspect.isclass(inner := vars(owner).get(name)):
                yield from _changed_constants(node, inner, stores)
            case ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name)) if stores[name] == 1:
                written, live = written_literal(node), vars(owner).get(name, ...)
                is_constant = is_literal(live) and not isinstance(live, list | dict | set)
                if written and is_constant and literal(live) != written:
                    yield name, written, literal(live)
