"""Checks what a plugin's methods return, and names the file and the method of a wrong result."""

import inspect
import reprlib
import sys
from collections.abc import Iterable, Iterator, Mapping, Set
from pathlib import PurePath
from typing import Any, TypeVar, cast

from clefkit.errors import PluginError

T = TypeVar("T")

_NOT_THE_AUTHORS = {"clefkit", "pydantic", "torch", *sys.stdlib_module_names}
_BRIEF = reprlib.Repr()
_BRIEF.maxlevel, _BRIEF.maxstring, _BRIEF.maxother = 2, 60, 60


def wrong_return(owner: object, method: str, gave: str, needed: str) -> PluginError:
    """Return the error for a method of a plugin, or of a part of one, that broke its contract."""
    who = f"The class {type(owner).__name__}"
    if hasattr(owner, "kind"):
        who = f"The {owner.kind} '{getattr(owner, 'name', type(owner).__name__)}'"
    return PluginError(
        f"{who} gave {gave} from {located(owner, method)}. It must give {needed}. "
        "This is a fault in the plugin."
    )


def returned(owner: object, method: str, value: T, kind: Any, needed: str) -> T:
    """Return what a method gave, if that is an instance of `kind`."""
    if not isinstance(value, kind):
        raise wrong_return(owner, method, described(value), needed)
    return value


def in_order(owner: object, method: str, results: Any, needed: str) -> Iterator[Any]:
    """Return an iterator over a method's results. Refuse what only looks like a sequence."""
    # A dictionary by ID would pass its keys off as the results, and a string its letters.
    is_iterable = hasattr(results, "__iter__") or hasattr(results, "__getitem__")
    is_scalar = getattr(results, "ndim", None) == 0
    is_unordered = isinstance(results, Mapping | set | frozenset)
    if not is_iterable or is_scalar or is_unordered or isinstance(results, str | bytes):
        raise wrong_return(owner, method, described(results), needed)
    return iter(cast(Iterable[Any], results))


def described(value: object) -> str:
    """Describe any value in a few words, however large it is."""
    kind = type(value).__name__
    if isinstance(shape := getattr(value, "shape", None), tuple) and shape:
        return f"{'an array' if kind == 'ndarray' else f'a {kind}'} of shape {tuple(shape)}"
    if value is None or isinstance(value, str | int | float | PurePath):
        return _BRIEF.repr(value)
    if isinstance(value, list | tuple | Set | Mapping):
        return " ".join(["the", kind, *_BRIEF.repr(value).split()])
    return f"the class {value.__name__}" if isinstance(value, type) else f"an object of type {kind}"


def located(owner: object, method: str) -> str:
    """Return the method with its file and line, or the class's file if it inherits the method."""
    classes = authors_classes(type(owner))
    for cls in classes:
        if code := getattr(inspect.unwrap(vars(cls).get(method)), "__code__", None):  # type: ignore[arg-type]
            return f"`{method}` ({code.co_filename}, line {code.co_firstlineno})"
    files = (getattr(sys.modules.get(cls.__module__), "__file__", None) for cls in classes)
    return f"`{method}` ({file})" if (file := next(files, None)) else f"`{method}`"


def authors_classes(cls: type) -> list[type]:
    """Return a class and those of its bases that are neither clefkit's nor a library's below it."""
    return [
        base for base in cls.__mro__ if base.__module__.partition(".")[0] not in _NOT_THE_AUTHORS
    ]
