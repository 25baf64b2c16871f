"""Plain values, which can be written into a module's source and read back."""

import ast
import hashlib
import re
import sys
from contextlib import suppress
from dataclasses import is_dataclass
from pathlib import PurePath
from typing import Any

SECRET = re.compile(r"token|key|secret|passw", re.IGNORECASE)
_NAMESPACES = ("types.SimpleNamespace", "argparse.Namespace")
_MOST_ELEMENTS = 10_000
_DEEPEST = 8


def is_literal(value: Any) -> bool:
    value = _without_numpy(value)
    if type(value) is dict:
        return is_literal(list(value.items()))
    if type(value) in (list, tuple, set):
        return all(map(is_literal, value))
    if _type_name(value) in _NAMESPACES:
        return has_plain_attributes(value)
    if _type_name(value) == "numpy.ndarray":
        return value.dtype.kind in "biufU" and 0 < value.size <= _MOST_ELEMENTS
    plain = (type(None), bool, int, float, str, bytes)
    return type(value) in plain or isinstance(value, PurePath)


def has_plain_attributes(value: Any) -> bool:
    """Say whether an object holds only plain values, of which none may be a password."""
    attributes = getattr(value, "__dict__", None)
    if not attributes or not is_literal(attributes):
        return False
    return not any(isinstance(one, str) and SECRET.search(key) for key, one in attributes.items())


def literal(value: Any) -> str:
    """Like `repr`, but a set has one order, and infinity can be read back."""
    if type(value) is dict:
        return "{" + ", ".join(f"{literal(k)}: {literal(v)}" for k, v in value.items()) + "}"
    if type(value) is set:
        return f"set([{', '.join(sorted(map(literal, value)))}])"
    if type(value) in (list, tuple):
        items = "".join(f"{literal(one)}, " for one in value).rstrip()
        return f"[{items}]" if type(value) is list else f"({items})"
    if isinstance(value, PurePath):
        return _call("pathlib.Path", repr(str(value)))
    if _type_name(value) in _NAMESPACES:
        return _call(_type_name(value), f"**{literal(vars(value))}")
    if _type_name(value) == "numpy.ndarray":
        return _call("numpy.array", f"{literal(value.tolist())}, {value.dtype.str!r}")
    return ast.unparse(ast.Constant(_without_numpy(value)))


def written_literal(node: ast.AST | None) -> str | None:
    """Return `literal` of an expression, or of what a statement assigns, if it is a plain value."""
    if isinstance(node, ast.Assign | ast.AnnAssign):
        node = node.value
    try:
        value = ast.literal_eval(node) if node else ...
    except (ValueError, TypeError):
        return None
    return literal(value) if is_literal(value) else None


def state_hash(value: Any) -> str:
    """Hash the arrays, containers and settings in a value that is not plain."""
    return hashlib.sha256(repr(_state(value, _DEEPEST)).encode()).hexdigest()


def _state(value: Any, depth: int) -> object:
    # A network starts at random and is changed by training, so no build would find its own fit.
    if not depth or hasattr(type(value), "state_dict"):
        return None
    if hasattr(type(value), "__array__"):
        with suppress(TypeError, ValueError, RuntimeError):  # A tensor on a GPU.
            array = value.__array__()
            has_objects = array.dtype.hasobject  # Their bytes are addresses.
            content = state_hash(array.tolist()).encode() if has_objects else array.tobytes()
            return array.shape, hashlib.sha256(content).hexdigest()
    if isinstance(value, dict):
        return [_state(item, depth - 1) for item in value.items()]
    if isinstance(value, list | tuple | set | frozenset):
        items = [repr(_state(item, depth - 1)) for item in value]
        return items if isinstance(value, list | tuple) else sorted(items)
    if is_literal(value):
        return literal(value)
    # A library's object, such as a logger, changes as it is used.
    is_settings = is_dataclass(type(value)) or _type_name(value).startswith(
        ("__main__", *_NAMESPACES)
    )
    attributes = getattr(value, "__dict__", {}).items() if is_settings else ()
    public = {key: one for key, one in attributes if key[0] != "_" and not SECRET.search(key)}
    return type(value).__name__, _state(public, depth - 1)


def _call(function: str, arguments: str) -> str:
    """Write a call that needs no import, as the user's variables may have any name."""
    module, _, name = function.partition(".")
    return f"__import__({module!r}).{name}({arguments})"


def _type_name(value: Any) -> str:
    return f"{type(value).__module__}.{type(value).__name__}"


def _without_numpy(value: Any) -> Any:
    numpy = sys.modules.get("numpy")  # Importing it would slow down `--help`.
    return value.item() if numpy and isinstance(value, numpy.generic) else value
