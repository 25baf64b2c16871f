"""Draws the tune split and the folds by seeded pixel hashes, so exact copies stay together."""

from collections import Counter
from collections.abc import Sequence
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
    seed: int = 0
    folds: int = Field(default=1, ge=1)
    """Fit each member once per fold: it stops early on that fold and trains on the others."""
    final: bool = False
    """Fit the members once more, on all labelled images, for the submission."""

    @model_validator(mode="after")
    def _leave_some_to_train(self) -> Self:
        if self.scheme == "merged" and self.tune + MERGED_VALID_SHARE >= 1:
            raise ValueError("tune and valid together would take every image")
        return self


def hold_out(images: Sequence[F], count: int, salt: object) -> tuple[list[F], list[F]]:
    """Return the rest and `count` held-out images, in order. Exact copies can add a few."""
    copies = Counter(image.digest for image in images)
    drawn: set[str] = set()
    for image_digest in _shuffled_digests(images, salt):
        if count <= 0:
            break
        drawn.add(image_digest)
        count -= copies[image_digest]
    return _partition(images, drawn)


def train_and_tune(
    examples: Sequence[Example], options: SplitOptions
) -> tuple[list[Example], list[Example]]:
    share = options.tune / (1 - MERGED_VALID_SHARE if options.scheme == "merged" else 1)
    ordered = sorted(examples, key=lambda example: example.id)
    train, tune = hold_out(ordered, max(1, round(share * len(examples))), options.seed)
    if len(train) < 2:
        raise ClefkitError(
            f"The training set has {len({one.digest for one in examples})} different usable "
            f"images: too few to train on after holding out {options.tune:.0%} for tuning."
        )
    return train, tune


def fold(images: Sequence[F], number: int, folds: int) -> tuple[list[F], list[F]]:
    """Return the images of the other folds, and those of fold `number`, counted from 0."""
    shuffled = _shuffled_digests(images, "folds")
    if len(shuffled) < 2 * folds:
        raise ClefkitError(f"{len(shuffled)} different images are too few for {folds} folds.")
    return _partition(images, set(shuffled[number::folds]))


def _shuffled_digests(images: Sequence[ImageFile], salt: object) -> list[str]:
    return sorted({image.digest for image in images}, key=lambda one: digest([salt, one]))


def _partition(images: Sequence[F], drawn: set[str]) -> tuple[list[F], list[F]]:
    return (
        [image for image in images if image.digest not in drawn],
        [image for image in images if image.digest in drawn],
    )
