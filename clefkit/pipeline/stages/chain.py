"""A run's stages in order: members, an optional ensembler, then post-processors."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import or_
from typing import Any

from clefkit.api import (
    Captioner,
    DraftOptions,
    Edition,
    Ensembler,
    ImageFile,
    PostProcessor,
    RemoteCaptioner,
    ScoreEnsembler,
    Tagger,
    Task,
)
from clefkit.api.records import Label
from clefkit.api.systems import System
from clefkit.data.ids import first_few
from clefkit.data.tables.writer import as_written
from clefkit.errors import ClefkitError, MissingRowsError
from clefkit.pipeline.stages.external_members import (
    TUNE_ADVICE,
    FileMember,
    FileStage,
    RunMember,
    RunStage,
    ScoresMember,
    ScoresStage,
)
from clefkit.pipeline.stages.fit_data import FitData, Fold, UsedRun, unlabelled
from clefkit.pipeline.stages.kinds import (
    CaptionerStage,
    LabelStage,
    RemoteStage,
    ScoreEnsemblerStage,
    TaggerStage,
)
from clefkit.pipeline.stages.outputs import concatenate
from clefkit.pipeline.stages.stage import Output, Stage
from clefkit.store.keys import digest
from clefkit.store.seen_images import SeenImages, short_digests
from clefkit.store.steps import StepCache
from clefkit.tasks import TASKS

_STAGES: Mapping[type[System], type[Stage[Any]]] = {
    Tagger: TaggerStage,
    RemoteCaptioner: RemoteStage,
    Captioner: CaptionerStage,
    ScoreEnsembler: ScoreEnsemblerStage,
    RunMember: RunStage,
    ScoresMember: ScoresStage,
    FileMember: FileStage,
    System: LabelStage,
}

Labels = dict[str, Label]

_FEW = 2
"""So many empty captions are filled in, whatever their share."""


def make_stage(
    label: str, system: System, task: Task, cache: StepCache, fold: Fold | None = None
) -> Stage[Any]:
    kinds = (stage for base, stage in _STAGES.items() if isinstance(system, base))
    return next(kinds)(label, system, task, cache, fold)


@dataclass(frozen=True)
class Chain:
    stages: Sequence[Stage[Any]]

    @property
    def members(self) -> list[Stage[Any]]:
        """The stages that predict from the images alone. They come first."""
        return [
            stage
            for stage in self.stages
            if not isinstance(stage.plugin, Ensembler | PostProcessor)
        ]

    def missing_members(self, images: Sequence[ImageFile]) -> list[str]:
        """Return the labels of the members that cannot predict for these images."""
        return [stage.label for stage in self.stages if not _covers(stage, images)]

    def check(self, data: FitData) -> None:
        """Fail before training if a stage will lack the predictions that it is fitted on."""
        try:
            missing = self.missing_members(data.tune_images)
        except MissingRowsError as error:
            raise ClefkitError(f"{error} It has rows for the rest of tune. {TUNE_ADVICE}") from None
        learners = [stage for stage in self.stages if stage.fits_on_predictions]
        tuned = [stage for stage in learners if stage.needs_tune]
        if tuned and missing:
            rule = TASKS[tuned[0].task].untuned_ensembler
            raise ClefkitError(
                f"{tuned[0].label} learns on the tune split, for which {missing[0]} has no "
                f"rows. Use a fixed rule such as {rule}, or give that member as a finished run. "
                f"For a model of your own, {TUNE_ADVICE}"
            )
        for stage in self.stages:
            stage.with_names(data)
            if isinstance(stage, ScoresStage):
                stage.check(data)
        drafted = [stage for stage in learners if isinstance(stage.plugin, DraftOptions)]
        if drafted and (missing := self.missing_members(data.training.train)):
            raise ClefkitError(
                f"{drafted[0].label} learns from drafts of the training images, for which "
                f"{missing[0]} has no rows. Give that member as a finished run."
            )

    def fit(self, data: FitData) -> None:
        """Fit the stages that are not fitted yet."""
        unfitted = {at: stage for at, stage in enumerate(self.stages) if not stage.is_fitted}
        # First for all stages, so that a run which cannot be used stops the build early.
        for stage in unfitted.values():
            stage.use_unseen_runs(data)
        for at, stage in unfitted.items():
            earlier = replace(self, stages=self.stages[:at])
            if not stage.fits_on_predictions:
                stage.fit(data, [])
            elif isinstance(stage.plugin, DraftOptions):
                stage.fit(data, _inputs(stage, earlier.drafts(data, stage.plugin, stage)))
            else:
                skips_tune = not stage.needs_tune and earlier.missing_members(data.tune_images)
                images = [] if skips_tune else data.tune_images
                stage.fit(data, _inputs(stage, earlier.predict(images)))

    def refitted(self, data: FitData, cache: StepCache) -> "Chain":
        """Return a copy that is fitted on other data."""
        copy = Chain([stage.unfitted(cache) for stage in self.stages])
        copy.fit(data)
        return copy

    def of_fold(self, fold: Fold | None) -> "Chain":
        """Return the members that hold out this fold, or the whole chain if there is none."""
        own = [
            replace(member, fold=None) for member in self.members if fold and member.fold == fold
        ]
        return Chain(own) if own else self

    def seen_images(self, train: Sequence[ImageFile], tune: Sequence[ImageFile]) -> SeenImages:
        """Return these images, on which the chain was fitted, and those that its runs have seen."""
        runs = (run for stage in self.stages for run in stage.upstream.values())
        own = SeenImages(trained=short_digests(train), tuned=short_digests(tune))
        return reduce(or_, (run.seen_images for run in runs if isinstance(run, UsedRun)), own)

    def predict(self, images: Sequence[ImageFile], first: Sequence[Output] = ()) -> list[Output]:
        """Return each stage's output. `first` takes the place of the first stages' outputs."""
        done = list(first)
        for stage in self.stages[len(first) :]:
            done.append(self._output(stage, images, _inputs(stage, done)))
        return done

    def _output(
        self, stage: Stage[Any], images: Sequence[ImageFile], inputs: Sequence[Output]
    ) -> Output:
        return stage.predict(images, inputs)

    def drafts(self, data: FitData, options: DraftOptions, learner: Stage[Any]) -> list[Output]:
        """Return each stage's predictions for train and tune."""
        train, cache = unlabelled(data.training.train), learner.cache
        parts = [self.predict(data.tune_images)]
        if options.drafts == "in-sample":
            parts.append(self.predict(train))
        for number in range(options.draft_folds if options.drafts == "cross-fitted" else 0):
            cache.reporter.note(
                f"{learner.label}: drafts for fold {number + 1} of {options.draft_folds}"
            )
            rest, held = data.fold(number, options.draft_folds)
            parts.append(self.refitted(data.with_examples(rest), cache).predict(unlabelled(held)))
        return [
            Output(
                digest([part.id for part in outputs]),
                concatenate([part.predictions for part in outputs]).of([*train, *data.tune_images]),
            )
            for outputs in zip(*parts, strict=True)
        ]


def count_requests(
    stages: Sequence[Stage[Any]], predicted: int, train: int, tune: int
) -> dict[str, int]:
    """Return the most requests to each url, in a build that predicts for so many images."""
    images = predicted + _drafted_images(stages, train, tune)
    requests: Counter[str] = Counter()
    for stage in stages:
        own = stage.plugin
        plugins = (
            [member.plugin for member in own.run.members] if isinstance(own, RunMember) else [own]
        )
        for plugin in plugins:
            if isinstance(plugin, RemoteCaptioner):
                requests[plugin.url] += images * plugin.requests_per_image()
    return dict(requests)


def _drafted_images(stages: Sequence[Stage[Any]], train: int, tune: int) -> int:
    """Count the images that `Chain.fit` has the members predict for, besides tune itself."""
    images = 0
    for at, stage in enumerate(stages):
        if stage.fits_on_predictions and isinstance(options := stage.plugin, DraftOptions):
            images += train
            earlier, folds = stages[:at], options.draft_folds
            if options.drafts == "cross-fitted" and any(
                other.fits_on_predictions for other in earlier
            ):
                images += folds * (tune + _drafted_images(earlier, train - train // folds, tune))
    return images


def _covers(stage: Stage[Any], images: Sequence[ImageFile]) -> bool:
    run = stage.plugin.run if isinstance(stage.plugin, RunMember) else None
    return run.covers(images) if isinstance(run, UsedRun) else stage.covers(images)


def _inputs(stage: Stage[Any], done: Sequence[Output]) -> Sequence[Output]:
    if isinstance(stage.plugin, Ensembler):
        return list(done)
    return done[-1:] if isinstance(stage.plugin, PostProcessor) else []


@dataclass(frozen=True)
class Predictor:
    chain: Chain
    baseline: Stage[Any] | None
    edition: Edition
    cache: StepCache

    @property
    def stages(self) -> list[Stage[Any]]:
        """The chain's stages, then the baseline."""
        return [*self.chain.stages, *([self.baseline] if self.baseline else [])]

    @property
    def last(self) -> str:
        """The label of the stage whose predictions are the run's."""
        return self.chain.stages[-1].label

    def fit(self, data: FitData) -> None:
        self.chain.fit(data)
        if self.baseline:
            self.baseline.fit(data, [])

    def predict(self, images: Sequence[ImageFile], split: str) -> dict[str, Labels]:
        """Return each stage's predictions by image ID, under the stage's label."""
        readable = [image for image in images if image.digest]
        fallback = _by_id(self.baseline.predict(images, [])) if self.baseline else {}
        raw: list[Labels] = [{} for _ in self.chain.stages]
        if readable:
            raw = [_by_id(output) for output in self.chain.predict(readable)]
        self._refuse_mostly_empty(raw[-1], split)
        self._warn_of_repairs(raw[-1], images, split)
        return {
            stage.label: self._repaired(labels, images, fallback)
            for stage, labels in zip(self.stages, [*raw, fallback], strict=False)
        }

    def _repaired(self, labels: Labels, images: Sequence[ImageFile], fallback: Labels) -> Labels:
        form = self.edition.submission
        rows = {}
        for image in images:
            label = labels.get(image.id, "")
            if label == "":
                label = fallback.get(image.id, "")
            if label == "":
                raise ClefkitError(
                    f"{image.id} has no prediction, and edition {self.edition.name} has no "
                    "baseline for this task to fill in."
                )
            rows[image.id] = (
                as_written(label, form) if isinstance(label, str) else label[: form.max_concepts]
            )
        return rows

    def _refuse_mostly_empty(self, labels: Labels, split: str) -> None:
        """Raise if filling in the empty captions would make the result mostly the baseline's."""
        empty = [image_id for image_id, label in labels.items() if label == ""]
        if len(empty) > max(_FEW, len(labels) / 2):
            raise ClefkitError(
                f"{self.last} gave an empty caption for {len(empty):,} of the {len(labels):,} "
                f"{split} images: {first_few(empty)}. Mend it, or use another captioner."
            )

    def _warn_of_repairs(self, labels: Labels, images: Sequence[ImageFile], split: str) -> None:
        limit = self.edition.submission.max_concepts
        repairs = {
            "cannot be read, and get the baseline's prediction": [
                image.id for image in images if not image.digest
            ],
            "got an empty caption, and get the baseline's instead": [
                image_id for image_id, label in labels.items() if label == ""
            ],
            f"got more than {limit} concepts, and keep the surest {limit}": [
                image_id
                for image_id, label in labels.items()
                if not isinstance(label, str) and len(label) > limit
            ],
        }
        for what, ids in repairs.items():
            if ids:
                self.cache.reporter.warn(
                    f"{len(ids):,} of the {split} images {what}: {first_few(ids)}."
                )


def _by_id(output: Output) -> Labels:
    predictions = output.predictions
    return dict(zip((image.id for image in predictions.images), predictions.labels, strict=True))
