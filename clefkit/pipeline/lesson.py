"""What a stage learns from."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

from clefkit.api import Example, ImageFile, TrainingData
from clefkit.data.splits import fold
from clefkit.errors import ClefkitError
from clefkit.store.keys import digest


@dataclass(frozen=True)
class Lesson:
    """Training data, with the hash that stands for it in keys."""

    data: TrainingData
    source: str
    """The hash of the labelled set from which train and tune were cut."""
    run_train: Sequence[Example] = ()
    """The whole train split, if this lesson has other examples. It decides the concepts."""
    extra: frozenset[str] = frozenset()
    """The IDs of the examples that came from outside data."""
    layout_names: Mapping[str, str] = field(default_factory=dict)
    """The concepts' names as release 0.1.0 read them: only from a file that the layout names."""

    @cached_property
    def fingerprint(self) -> str:
        data = self.data
        splits = [
            [(one.id, one.digest, sorted(one.concepts), one.caption) for one in split]
            for split in (data.train, data.tune)
        ]
        return digest([splits, data.concepts, data.names])

    @cached_property
    def tune_images(self) -> list[ImageFile]:
        return unlabelled(self.data.tune)

    def on(self, train: Sequence[Example], tune: Sequence[Example] | None = None) -> Self:
        """Return a lesson on other examples, with the same concepts."""
        data = replace(self.data, train=train, tune=tune or self.data.tune)
        return replace(self, data=data, run_train=self.run_train or self.data.train)

    def with_extra(self, examples: Sequence[Example]) -> Self:
        """Return a lesson that also trains on outside data. Tune and the concepts stay."""
        rows = [(one.id, one.digest, sorted(one.concepts), one.caption) for one in examples]
        return replace(
            self.on([*self.data.train, *examples]),
            source=digest([self.source, rows]),
            extra=self.extra | {one.id for one in examples},
        )

    def of_fold(self, number: int, folds: int) -> Self:
        """Return the lesson that tunes on one fold. Outside data is never held out."""
        own = [one for one in self.data.train if one.id not in self.extra]
        rest, held = fold(own, number, folds)
        return self.on([*rest, *(one for one in self.data.train if one.id in self.extra)], held)

    def with_layout_names(self) -> Self:
        return replace(self, data=replace(self.data, names=self.layout_names))

    def of_concepts_seen(self, times: int) -> Self:
        counts = Counter(cui for one in self.run_train or self.data.train for cui in one.concepts)
        kept = tuple(cui for cui in self.data.concepts if counts[cui] >= times)
        if not kept:
            raise ClefkitError(f"No concept is in {times:,} training images. Lower min_count.")
        return replace(self, data=replace(self.data, concepts=kept))


def unlabelled(examples: Sequence[ImageFile]) -> list[ImageFile]:
    """A prediction must never see labels."""
    return [ImageFile(id=one.id, path=one.path, digest=one.digest) for one in examples]
