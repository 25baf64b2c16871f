"""Plain values, which can be written into a module's source and read back."""

import ast
import sys
from typing import Any


def is_literal(value: Any) -> bool:
    value = _without_numpy(value)
    if type(value) is dict:
        return is_literal(list(value.items()))
    if type(value) in (list, tuple, set):
        return all(map(is_literal, value))
    return type(value) in (type(None), bool, int, float, str, bytes)


def literal(value: Any) -> str:
    """Like `repr`, but a set has one order, and infinity can be read back."""
    if type(value) is dict:
        return "{" + ", ".join(f"{literal(k)}: {literal(v)}" for k, v in value.items()) + "}"
    if type(value) is set:
        return f"set([{', '.join(sorted(map(literal, value)))}])"
    if type(value) in (list, tuple):
        items = "".join(f"{literal(one)}, " for one in value).rstrip()
        return f"[{items}]" if type(value) is list else f"({items})"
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


def _without_numpy(value: Any) -> Any:
    numpy = sys.modules.get("numpy")  # Importing it would slow down `--help`.
    return value.item() if numpy and isinstance(value, numpy.generic) else value
