"""The statements that a script or a notebook has run, and the names that they bind."""

import ast
import linecache
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, TypeAlias

from clefkit.local.bytecode import functions_of

Definition: TypeAlias = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef

_CHANGING_METHODS = frozenset(
    {"append", "extend", "insert", "add", "update", "setdefault"}
    | {"pop", "popitem", "remove", "discard", "clear", "sort", "reverse"}
)


def history_of(cls: type, namespace: Mapping[str, Any]) -> list[ast.stmt]:
    """Return the statements in the scopes around a class, oldest first."""
    if isinstance(cells := namespace.get("_ih"), list):  # IPython's input history.
        texts = cells
    else:
        texts = [_text_of(namespace.get("__file__") or "<string>")]
    scopes = set(cls.__qualname__.split(".")[:-1])
    return [one for text in texts for one in _statements(_parse(text), scopes)]


def definition_of(value: Any, history: list[ast.stmt]) -> Definition | None:
    """Find the statement that made this very function or class, though a later one has its name."""
    codes = [function.__code__ for function in functions_of(value)]
    nodes = reversed(history) if not codes else ast.walk(_parse(_text_of(codes[0].co_filename)))
    for node in nodes:
        if isinstance(node, Definition) and node.name == value.__name__:
            first = first_line(node)
            if not codes or first <= codes[0].co_firstlineno <= (node.end_lineno or first):
                return node
    return None


def first_line(node: Definition) -> int:
    """Return the line at which Python says that a definition starts: that of its decorators."""
    return min(one.lineno for one in (node, *node.decorator_list))


def bindings_of(name: str, history: list[ast.stmt]) -> Iterator[ast.stmt]:
    """Yield the statements that bind a name, newest first. An import has only that name."""
    for node in reversed(history):
        if isinstance(node, ast.Import):
            for alias in node.names:
                if (alias.asname or alias.name.partition(".")[0]) == name:
                    yield ast.Import([alias])
        elif isinstance(node, ast.ImportFrom) and not node.level:
            for alias in node.names:
                if (alias.asname or alias.name) == name:
                    yield ast.ImportFrom(node.module, [alias], 0)
        elif isinstance(node, Definition) and node.name == name:
            yield node
        elif isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            names = (one for one in ast.walk(node) if isinstance(one, ast.Name))
            if any(one.id == name and isinstance(one.ctx, ast.Store) for one in names):
                yield node


def changed_names(*trees: ast.AST) -> set[str]:
    """Return the variables, and attributes such as `CFG.width`, that some code changes in place."""
    found: set[str] = set()
    for node in (one for tree in trees for one in ast.walk(tree)):
        match node:
            case ast.Global(names):
                found.update(names)
            case ast.Attribute(ctx=ast.Store()):
                found.add(ast.unparse(node))
            case ast.Subscript(value, ctx=ast.Store() | ast.Del()):
                found.add(ast.unparse(value).partition("[")[0])
            case ast.Call(ast.Attribute(value, method)) if method in _CHANGING_METHODS:
                found.add(ast.unparse(value).partition("[")[0])
    return found


def _text_of(filename: str) -> str:
    if filename == "<string>" and sys.argv[:1] == ["-c"]:
        return sys.orig_argv[-len(sys.argv)]
    return "".join(linecache.getlines(filename))  # IPython keeps its cells there.


def _parse(text: str) -> ast.Module:
    with suppress(SyntaxError, ValueError):  # The history also has the cells that failed.
        return ast.parse(text)
    return ast.Module([], [])


def _statements(parent: ast.AST, scopes: set[str]) -> Iterator[ast.stmt]:
    for node in ast.iter_child_nodes(parent):
        if isinstance(node, ast.stmt):
            yield node
        if not isinstance(node, Definition) or node.name in scopes:
            yield from _statements(node, scopes)
