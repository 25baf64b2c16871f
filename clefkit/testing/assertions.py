"""The assertions that the conformance checks share."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from clefkit.api import ImageFile

# Sums of floats come out a little differently in batches of other sizes.
_TOLERANCE = 1e-4

Predict = Callable[[Sequence[ImageFile]], list[Any]]


class ConformanceError(AssertionError):
    """A plugin broke a rule. `rule` holds the rule's name, which also starts the message."""

    def __init__(self, rule: str, detail: str) -> None:
        super().__init__(f"{rule}: {detail}")
        self.rule = rule


def require(holds: bool, rule: str, detail: str) -> None:
    if not holds:
        raise ConformanceError(rule, detail)


@contextmanager
def checking(rule: str, situation: str) -> Iterator[None]:
    """Report any error in the block as a violation of this rule."""
    try:
        yield
    except ConformanceError:
        raise
    except Exception as error:
        raise ConformanceError(rule, f"{situation}: {type(error).__name__}: {error}") from error


def require_same(expected: Sequence[Any], found: Sequence[Any], rule: str, situation: str) -> None:
    for before, after in zip(expected, found, strict=True):
        if not _same(before, after):
            raise ConformanceError(rule, f"{situation}, {before!r} became {after!r}")


def check_order(predict: Predict, images: Sequence[ImageFile], expected: Sequence[Any]) -> None:
    # Reversing the images would not catch a plugin that reverses its results.
    order = [*range(1, len(images), 2), *range(0, len(images), 2)]
    found = predict([images[at] for at in order])
    situation = "with the images in another order"
    require_same([expected[at] for at in order], found, "independent of order", situation)


def check_batches(predict: Predict, images: Sequence[ImageFile], expected: Sequence[Any]) -> None:
    rule, situation = "independent of batch", "with one image apart from the others"
    with checking(rule, situation):
        require_same(expected, predict(images[:1]) + predict(images[1:]), rule, situation)


def _same(one: Any, other: Any) -> bool:
    if isinstance(one, tuple):
        return len(one) == len(other) and all(map(_same, one, other))
    if isinstance(one, float | np.ndarray) and other is not None:
        return np.shape(one) == np.shape(other) and np.allclose(one, other, 0, _TOLERANCE)
    return bool(one == other)
