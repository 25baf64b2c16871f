"""What a stage is fitted on: the data, and the finished runs that it uses."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self, TypeAlias

from clefkit.api import Example, FinishedRun, ImageFile, TrainingData
from clefkit.data.cases import CaseClue
from clefkit.data.splits import case_keys, fold
from clefkit.errors import ClefkitError
from clefkit.store.keys import digest
from clefkit.store.manifest import StageRecord
from clefkit.store.seen_images import SeenImages

Fold: TypeAlias = tuple[int, int]
"""The number of the fold that a k-fold member holds out, and k."""


@dataclass(frozen=True)
class FitData:
    """`TrainingData`, with the hashes that stand for it in cache keys."""

    training: TrainingData
    source: str
    """The hash of the labelled set from which train and tune were cut."""
    run_train: Sequence[Example] = ()
    """The run's whole train split, where `training` has other examples. `min_count` counts it."""
    extra: frozenset[str] = frozenset()
    """The IDs of the examples that came from outside data."""
    all_names: Callable[[], Mapping[str, str]] = dict
    """Returns every concept name of the data set. Only metrics that set `needs_names` need them."""
    cases: Mapping[str, str] = field(default_factory=dict)
    """Each labelled image's case, by its digest. A missing digest is a case of its own."""
    clues: Callable[[], Sequence[CaseClue]] = tuple
    """Returns each labelled image's caption and article, which link it to other data's cases."""
    labelled: Sequence[ImageFile] = ()
    """Every labelled image of the data, whichever split has it."""
    scored: Sequence[ImageFile] = ()
    """The images of valid, and their copies."""

    @cached_property
    def fingerprint(self) -> str:
        data = self.training
        splits = [
            [(image.id, image.digest, sorted(image.concepts), image.caption) for image in split]
            for split in (data.train, data.tune)
        ]
        return digest([splits, data.concepts, data.names])

    @cached_property
    def tune_images(self) -> list[ImageFile]:
        return unlabelled(self.training.tune)

    @property
    def held_out(self) -> list[ImageFile]:
        """The labelled images that train lacks."""
        trained = {example.digest for example in self.training.train}
        return [image for image in self.labelled if image.digest not in trained]

    def with_examples(
        self, train: Sequence[Example], tune: Sequence[Example] | None = None
    ) -> Self:
        """Replace the examples, and keep the concepts."""
        data = replace(self.training, train=train, tune=tune or self.training.tune)
        return replace(self, training=data, run_train=self.run_train or self.training.train)

    def with_extra(self, examples: Sequence[Example]) -> Self:
        """Add outside data to train. Tune and the concepts stay as they are."""
        rows = [
            (image.id, image.digest, sorted(image.concepts), image.caption) for image in examples
        ]
        return replace(
            self.with_examples([*self.training.train, *examples]),
            source=digest([self.source, rows]),
            extra=self.extra | {image.id for image in examples},
        )

    def fold(self, number: int, folds: int) -> tuple[list[Example], list[Example]]:
        """Return train without fold `number`, and that fold. Each case is in one fold."""
        return fold(self.training.train, number, folds, self.cases)

    def of_fold(self, number: int, folds: int) -> Self:
        """Tune on one fold, and train on the others. Outside data is never held out."""
        own = [example for example in self.training.train if example.id not in self.extra]
        rest, held = fold(own, number, folds, self.cases)
        extra = [example for example in self.training.train if example.id in self.extra]
        held_cases = set(case_keys(held, self.cases))
        rest += [example for example in extra if self.cases.get(example.digest) not in held_cases]
        return self.with_examples(rest, held)

    def with_all_names(self) -> Self:
        return replace(self, training=replace(self.training, names=self.all_names()))

    def with_min_count(self, times: int) -> Self:
        counts = Counter(
            cui for example in self.run_train or self.training.train for cui in example.concepts
        )
        kept = tuple(cui for cui in self.training.concepts if counts[cui] >= times)
        if not kept:
            raise ClefkitError(f"No concept is in {times:,} training images. Lower min_count.")
        return replace(self, training=replace(self.training, concepts=kept))


def unlabelled(examples: Sequence[ImageFile]) -> list[ImageFile]:
    """Drop the labels, which a plugin must never see when it predicts."""
    return [ImageFile(id=image.id, path=image.path, digest=image.digest) for image in examples]


class UsedRun(FinishedRun):
    """A finished run, with the methods that only the core calls."""

    @property
    @abstractmethod
    def seen_images(self) -> SeenImages: ...

    @property
    @abstractmethod
    def as_stored(self) -> FinishedRun: ...

    @property
    @abstractmethod
    def records(self) -> list[StageRecord]: ...

    @abstractmethod
    def covers(self, images: Sequence[ImageFile]) -> bool: ...

    @abstractmethod
    def unseen(self, data: FitData, fold: Fold | None, fit: bool) -> "UsedRun | None":
        """Return a fit of the run that has seen none of the images that `data` holds out.

        That is the stored one, its first fit, or else a new one, which is None unless `fit` is
        set. With `fold`, a new one has only the run's members of that fold, if it has such.
        """
