"""Reads the bounds that an option's type states, for `plugins show`."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

_WORDS = {"ge": "from", "gt": "above", "le": "up to", "lt": "below"}


def describe_bounds(field: FieldInfo) -> str:
    """Return the bounds of an option's numbers and of its length, as in "from 1 up to 1,000"."""
    phrases = []
    for marks in _marks_within(field.annotation, field.metadata):
        stated = ((word, _bound(marks, key)) for key, word in _WORDS.items())
        ends = [f"{word} {bound:,.15g}" for word, bound in stated if bound is not None]
        phrases.append(" ".join(ends).replace(" below", " to below"))
        if length := _bound(marks, "max_length"):
            phrases.append(f"a length of up to {length:,}")
    return "; ".join(dict.fromkeys(filter(None, phrases)))


def _marks_within(annotation: Any, marks: Sequence[Any] = ()) -> Iterator[list[Any]]:
    """Yield the marks of each type inside an annotation, and then its own."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        yield from _marks_within(arguments[0], [*marks, *arguments[1:]])
        return
    for inner in () if origin is Literal else arguments:
        yield from _marks_within(inner)
    yield [inner for mark in marks for inner in getattr(mark, "metadata", [mark])]


def _bound(marks: Sequence[Any], key: str) -> float | None:
    bounds = (getattr(mark, key, None) for mark in marks)
    return next((bound for bound in bounds if isinstance(bound, int | float)), None)
