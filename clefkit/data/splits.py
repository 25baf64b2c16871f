"""Draws the tune split and the folds by seeded hashes, and keeps each case together.

`cases` maps a pixel digest to its case's key. A digest that it lacks is a case of its own.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, model_validator

from clefkit.api import Example, ImageFile
from clefkit.errors import ClefkitError
from clefkit.store.keys import digest

F = TypeVar("F", bound=ImageFile)

MERGED_VALID_SHARE = 0.15


class SplitOptions(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    scheme: Literal["official", "merged"] = "official"
    """`merged` pools the official train and valid, and draws 15% of them as a new valid."""
    tune: float = Field(default=0.1, gt=0, lt=1)
    """The share held out for tuning: of the official train, or with `merged` of all labelled."""
    seed: int = Field(default=0, ge=-(2**63), lt=2**64)
    groups: Literal["cases", "pixels"] = "cases"
    """What a draw keeps together: the images of one case, or only those with the same pixels."""
    folds: int = Field(default=1, ge=1, le=1000)
    """Fit each member once per fold: it stops early on that fold and trains on the others."""
    final: bool = False
    """Fit the members once more, on all labelled images, for the submission."""

    @model_validator(mode="after")
    def _leave_some_to_train(self) -> Self:
        if self.scheme == "merged" and self.tune + MERGED_VALID_SHARE >= 1:
            raise ValueError("tune and valid together would take every image")
        return self


def hold_out(
    images: Sequence[F], count: int, salt: object, cases: Mapping[str, str]
) -> tuple[list[F], list[F]]:
    """Return the rest and `count` held-out images, in order. The last case can add a few."""
    sizes = Counter(case_keys(images, cases))
    drawn: set[str] = set()
    for key in _shuffled(sizes, salt):
        if count <= 0:
            break
        drawn.add(key)
        count -= sizes[key]
    return divide_by_case(images, drawn, cases)


def train_and_tune(
    examples: Sequence[Example], options: SplitOptions, cases: Mapping[str, str]
) -> tuple[list[Example], list[Example]]:
    share = options.tune / (1 - MERGED_VALID_SHARE if options.scheme == "merged" else 1)
    ordered = sorted(examples, key=lambda example: example.id)
    return hold_out(ordered, max(1, round(share * len(examples))), options.seed, cases)


def fold(
    images: Sequence[F], number: int, folds: int, cases: Mapping[str, str]
) -> tuple[list[F], list[F]]:
    """Return the images of the other folds, and those of fold `number`, counted from 0."""
    shuffled = _shuffled(case_keys(images, cases), "folds")
    if len(shuffled) < 2 * folds:
        raise ClefkitError(
            f"{len(shuffled)} different cases are too few for {folds} folds, which need two each."
        )
    return divide_by_case(images, set(shuffled[number::folds]), cases)


def case_keys(images: Sequence[ImageFile], cases: Mapping[str, str]) -> list[str]:
    return [cases.get(image.digest, image.digest) for image in images]


def _shuffled(keys: Iterable[str], salt: object) -> list[str]:
    return sorted(set(keys), key=lambda key: digest([salt, key]))


def divide_by_case(
    images: Sequence[F], held: set[str], cases: Mapping[str, str]
) -> tuple[list[F], list[F]]:
    """Return the images of other cases than the `held` ones, and the images of those."""
    keys = case_keys(images, cases)
    return (
        [image for image, key in zip(images, keys, strict=True) if key not in held],
        [image for image, key in zip(images, keys, strict=True) if key in held],
    )
