"""What compiled functions say of their source, and whether they still match it."""

import dis
import hashlib
import inspect
from collections.abc import Iterable, Iterator
from functools import cache, cached_property
from types import CodeType, FunctionType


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
    return [one for one in found if one.__code__.co_qualname.startswith(f"{value.__qualname__}.")]


def global_names(code: CodeType, operation: str) -> list[str]:
    """Return the names that `LOAD_NAME` reads at definition, or `LOAD_GLOBAL` in a call."""
    instructions = (one for inner in _nested(code) for one in dis.get_instructions(inner))
    return list(dict.fromkeys(one.argval for one in instructions if one.opname == operation))


def fingerprint(code: CodeType) -> str:
    """Hash what a function does, whatever its file and line numbers."""
    return hashlib.sha256(repr(list(map(_own_part, _nested(code)))).encode()).hexdigest()


def were_compiled_from(codes: Iterable[CodeType], text: bytes) -> bool:
    """Say whether the code of these modules and functions is all as this text has it."""
    running = (inner for code in codes for inner in _nested(code))
    return {(one.co_qualname, repr(_own_part(one))) for one in running} <= _parts_of(text)


@cache
def _parts_of(text: bytes) -> set[tuple[str, str]]:
    try:
        module = compile(text, "", "exec", dont_inherit=True)
    except (SyntaxError, ValueError):
        return set()
    return {(one.co_qualname, repr(_own_part(one))) for one in _nested(module)}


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
