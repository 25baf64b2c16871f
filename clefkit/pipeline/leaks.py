"""The rule against leaks through finished runs, and the data on which to fit such a run again.

A run that a stage uses must not have been trained on a labelled image that the stage's own train
split lacks, nor tuned on one that is scored. Copies and images of the same case count too,
but are found only while that run's data is at its path.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from typing import Self

from clefkit.api import Example, ImageFile
from clefkit.data.cases import CaseClue, joint_cases
from clefkit.data.duplicates import Sketchbook, find_copies, find_near_copies
from clefkit.data.splits import case_keys
from clefkit.data.tables.reader import read_table
from clefkit.errors import ClefkitError
from clefkit.pipeline.recipe.recipe import Recipe
from clefkit.pipeline.stages.fit_data import FitData
from clefkit.store.runs import VALID_PREDICTIONS, Run
from clefkit.store.seen_images import SeenImages, short_digest, short_digests
from clefkit.store.steps import StepCache


@dataclass(frozen=True)
class HeldOut:
    """The short digests of the images that a stage's runs must not have seen."""

    from_training: frozenset[str]
    from_tuning: frozenset[str]

    @classmethod
    def of(cls, data: FitData, others: Sequence[FitData], cache: StepCache) -> Self:
        """Find what `data` holds out, with its copies and cases in `others`, the runs' data."""
        known = {image.digest for image in data.labelled}
        by_digest = {image.digest: image for other in others for image in other.labelled}
        outside = [image for digest, image in by_digest.items() if digest not in known]
        cases: Mapping[str, str] = {}
        if outside and data.cases:
            near_copies = find_near_copies(outside, data.labelled, cache, Sketchbook())
            cases = joint_cases(data.cases, _joint_clues(data, others), near_copies)

        def with_kin(images: Sequence[ImageFile]) -> frozenset[str]:
            held = set(case_keys(images, cases))
            of_case = (key in held for key in case_keys(outside, cases))
            copies = compress(outside, find_copies(outside, [images], cache))
            return short_digests([*images, *copies, *compress(outside, of_case)])

        return cls(with_kin(data.held_out), with_kin(data.scored))

    def count_in(self, seen: SeenImages) -> int:
        return len(seen.trained & self.from_training | seen.tuned & self.from_tuning)


def split_like(data: FitData, own: FitData, labelled: Sequence[Example], held: HeldOut) -> FitData:
    """Divide another run's data, `own`, so that a stage which is fitted on `data` can use the run.

    Where its `labelled` images include all of `data`'s tune split, as those of the other task do,
    it gets that split. Otherwise it keeps its own, less the held-out images.
    """
    wanted = short_digests(data.training.tune)
    if wanted <= short_digests(labelled):
        train = _without(labelled, held.from_training)
        tune = [example for example in labelled if short_digest(example) in wanted]
    else:
        train = _without(own.training.train, held.from_training)
        tune = _without(own.training.tune, held.from_tuning)
    if len(train) < 2 or not tune:
        raise ClefkitError("Too few of its images would be left.")
    # The runs that it uses in turn must keep clear of the same images.
    return replace(
        own.with_examples(train, tune),
        labelled=[*data.held_out, *train, *tune],
        scored=data.scored,
        cases={**data.cases, **own.cases},
        clues=partial(_joint_clues, data, [own]),
    )


def has_leak(run: Run) -> bool:
    """Say whether a run was scored on images that it had seen."""
    if run.manifest.checked_for_leaks or not run.manifest.warnings:  # Any leak gave a warning.
        return False
    with suppress(ClefkitError):
        seen = SeenImages.read(run.folder)
        if not Recipe.load(run.folder).split.final and not seen.trained.isdisjoint(seen.tuned):
            return True
        table = read_table(run.folder / VALID_PREDICTIONS, run.manifest.task)
        return not seen.ids.isdisjoint(table.labels)
    return False


def _joint_clues(data: FitData, others: Sequence[FitData]) -> list[CaseClue]:
    """Return the clues of `data`, and those of the other images as a split of their own."""
    own = {clue.digest for clue in data.clues()}
    outside = (clue for other in others for clue in other.clues() if clue.digest not in own)
    return [*data.clues(), *(clue._replace(split="outside") for clue in outside)]


def _without(examples: Iterable[Example], digests: frozenset[str]) -> list[Example]:
    return [example for example in examples if short_digest(example) not in digests]
