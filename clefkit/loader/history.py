"""Finds the source of live code, in compiled functions and in a script's or notebook's history."""

import ast
import dis
import hashlib
import inspect
import linecache
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache, cached_property
from types import CodeType, FunctionType
from typing import Any, TypeAlias

Definition: TypeAlias = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef

_CHANGING_METHODS = frozenset(
    {"append", "extend", "insert", "add", "update", "setdefault"}
    | {"pop", "popitem", "remove", "discard", "clear", "sort", "reverse"}
)


def functions_of(value: object) -> list[FunctionType]:
    """Return a function without its decorators, or the methods that a class itself defines."""
    if not inspect.isclass(value):
        # Not `inspect.unwrap`: looking up an attribute makes lazy objects do their work.
        if inner := inspect.getattr_static(value, "__wrapped__", None):
            return functions_of(inner)
        return [value] if isinstance(value, FunctionType) else []
    found = []
    for member in vars(value).values():
        if isinstance(member, property | cached_property):
            found += functions_of(member.fget if isinstance(member, property) else member.func)
        elif isinstance(member, classmethod | staticmethod):
            found += functions_of(member.__func__)
        elif not inspect.isclass(member):
            found += functions_of(member)
    # Dataclasses and pydantic add methods of their own.
    return [
        function
        for function in found
        if function.__code__.co_qualname.startswith(f"{value.__qualname__}.")
    ]


def global_names(code: CodeType, operation: str) -> list[str]:
    """Return the names that `LOAD_NAME` reads at definition, or `LOAD_GLOBAL` in a call."""
    instructions = (
        instruction for inner in _nested(code) for instruction in dis.get_instructions(inner)
    )
    return list(
        dict.fromkeys(
            instruction.argval for instruction in instructions if instruction.opname == operation
        )
    )


def fingerprint(code: CodeType) -> str:
    """Hash what a function does, whatever its file and line numbers."""
    return hashlib.sha256(repr(list(map(_own_part, _nested(code)))).encode()).hexdigest()


def were_compiled_from(codes: Iterable[CodeType], text: bytes) -> bool:
    """Say whether the code of these modules and functions is all as this text has it."""
    running = (inner for code in codes for inner in _nested(code))
    return {(code.co_qualname, repr(_own_part(code))) for code in running} <= _parts_of(text)


@cache
def _parts_of(text: bytes) -> set[tuple[str, str]]:
    try:
        module = compile(text, "", "exec", dont_inherit=True)
    except (SyntaxError, ValueError):
        return set()
    return {(inner.co_qualname, repr(_own_part(inner))) for inner in _nested(module)}


def _own_part(code: CodeType) -> object:
    return code.co_code, code.co_names, [_constant(value) for value in code.co_consts]


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _constant(value: object) -> object:
    if isinstance(value, frozenset):  # Its order differs from one process to the next.
        return sorted(map(repr, value))
    return None if isinstance(value, CodeType) else value


def history_of(cls: type, namespace: Mapping[str, Any]) -> list[ast.stmt]:
    """Return the statements in the scopes around a class, oldest first."""
    if isinstance(cells := namespace.get("_ih"), list):  # IPython's input history.
        texts = cells
    else:
        texts = [_text_of(namespace.get("__file__") or "<string>")]
    scopes = set(cls.__qualname__.split(".")[:-1])
    return [statement for text in texts for statement in _statements(_parse(text), scopes)]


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
    return min(part.lineno for part in (node, *node.decorator_list))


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
            names = (inner for inner in ast.walk(node) if isinstance(inner, ast.Name))
            if any(found.id == name and isinstance(found.ctx, ast.Store) for found in names):
                yield node


def changed_names(*trees: ast.AST) -> set[str]:
    """Return the variables, and attributes such as `CFG.width`, that some code changes in place."""
    found: set[str] = set()
    for node in (inner for tree in trees for inner in ast.walk(tree)):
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
