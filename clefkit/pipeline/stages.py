"""The stage of each kind of plugin."""

import json
from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

from clefkit.api import (
    Affects,
    Captioner,
    Concepts,
    ConceptScores,
    Context,
    Ensembler,
    ImageFile,
    PostProcessor,
    Predictions,
    ScoreEnsembler,
    Tagger,
    TrainingData,
)
from clefkit.errors import ClefkitError
from clefkit.pipeline import outputs
from clefkit.pipeline.lesson import Lesson
from clefkit.pipeline.stage import Output, Stage, identify
from clefkit.store.files import write_json

D = TypeVar("D", Tagger, ScoreEnsembler)
Scored = tuple[str, ConceptScores]
"""Scores, after the ID of the step that made them."""


class DecidingStage(Stage[D]):
    """Scores first, and then decides by a rule that it tunes on the tune split."""

    def predict(self, images: Sequence[ImageFile], inputs: Sequence[Output]) -> Output:
        scored, scores = self._scores(images, inputs)

        def work(folder: Path, step: Context) -> None:
            decided = self.plugin.assign(scores, self.tuned)
            checked = outputs.one_for_each(decided, images, self.plugin, "Deciding", step)
            outputs.write_labels(folder, checked, self.task, self.plugin)

        done = self._after_fit("predict", Affects.DECISION, [scored, self.tuned], work)
        labels = outputs.read_labels([done.folder])
        return Output(
            done.id, Predictions(name=self.label, images=images, labels=labels, scores=scores)
        )

    def _tune(self, lesson: Lesson, inputs: Sequence[Output]) -> None:
        scored, scores = self._scores(lesson.tune_images, inputs)
        gold = [example.concepts for example in lesson.data.tune]

        def work(folder: Path, step: Context) -> None:
            tuned, rule = dict(self.plugin.tune(scores, gold)), self.plugin
            step.record(tuned=tuned)
            if rule.threshold == "auto" and tuned.get("threshold") in rule.threshold_range:
                step.note(
                    f"{self.label}: the best threshold, {tuned['threshold']}, is at the end of "
                    "threshold_range, so a wider range may do better."
                )

        self.tuned = self._after_fit("tune", Affects.DECISION, scored, work).facts["tuned"]

    @abstractmethod
    def _scores(self, images: Sequence[ImageFile], inputs: Sequence[Output]) -> Scored: ...


class TaggerStage(DecidingStage[Tagger]):
    def _narrowed(self, lesson: Lesson) -> Lesson:
        fewest = self.plugin.min_count
        return lesson.of_concepts_seen(fewest) if fewest > 1 else lesson

    def _fit(
        self, data: TrainingData, inputs: Sequence[Predictions[Any]], folder: Path, step: Context
    ) -> None:
        if not data.concepts:
            raise ClefkitError("No training image has a concept, so there is nothing to learn.")
        self.plugin.fit(data, folder, step)

    def _scores(self, images: Sequence[ImageFile], inputs: Sequence[Output]) -> Scored:
        concepts = _concepts_in(self.fitted.folder)

        def work(part: Sequence[ImageFile], title: str, folder: Path, step: Context) -> None:
            rows = self.plugin.score(part, self.model, step)
            rows = outputs.one_for_each(rows, part, self.plugin, title, step)
            outputs.write_scores(folder, rows, len(part), concepts, self.plugin)

        done, folders = self._in_parts("score", Affects.PREDICTION, images, [], work)
        return done, outputs.read_scores(folders, concepts)


class MergingStage(DecidingStage[ScoreEnsembler]):
    @property
    def learns(self) -> bool:
        return True

    def _fit(
        self, data: TrainingData, inputs: Sequence[Predictions[Any]], folder: Path, step: Context
    ) -> None:
        self.plugin.fit(data, inputs, folder, step)

    def _scores(self, images: Sequence[ImageFile], inputs: Sequence[Output]) -> Scored:
        def work(folder: Path, step: Context) -> None:
            members = [one.predictions.of(images) for one in inputs]
            merged = self.plugin.merge(members, self.model, step)
            rows = outputs.one_for_each(merged.values, images, self.plugin, self.label, step)
            outputs.write_scores(folder, rows, len(images), merged.concepts, self.plugin)
            write_json(folder / "concepts.json", merged.concepts)

        upstream = [[one.id for one in inputs], identify(images)]
        done = self._after_fit("score", Affects.PREDICTION, upstream, work, images)
        return done.id, outputs.read_scores([done.folder], _concepts_in(done.folder))


class CaptionerStage(Stage[Captioner]):
    def predict(self, images: Sequence[ImageFile], inputs: Sequence[Output]) -> Output:
        def work(part: Sequence[ImageFile], title: str, folder: Path, step: Context) -> None:
            offers = self.plugin.caption(part, self.model, step)
            offers = outputs.one_for_each(offers, part, self.plugin, title, step)
            outputs.write_candidates(folder, offers, self.plugin)

        done, folders = self._in_parts("predict", Affects.DECISION, images, [], work)
        offers = outputs.read_labels(folders)
        labels = [offer[0] for offer in offers]
        return Output(
            done, Predictions(name=self.label, images=images, labels=labels, candidates=offers)
        )

    def _fit(
        self, data: TrainingData, inputs: Sequence[Predictions[Any]], folder: Path, step: Context
    ) -> None:
        self.plugin.fit(data, folder, step)


class LaterStage(Stage[Ensembler | PostProcessor]):
    """A stage that works on earlier predictions: all members', or the one stage's before it."""

    @property
    def learns(self) -> bool:
        return type(self.plugin).fit not in (Ensembler.fit, PostProcessor.fit)

    @property
    def needs_tune(self) -> bool:
        return not isinstance(self.plugin, Ensembler) or self.plugin.needs_tune()

    def predict(self, images: Sequence[ImageFile], inputs: Sequence[Output]) -> Output:
        def work(part: Sequence[ImageFile], title: str, folder: Path, step: Context) -> None:
            earlier = [one.predictions.of(part) for one in inputs]
            if isinstance(self.plugin, Ensembler):
                labels = self.plugin.combine(earlier, self.model, step)
            else:
                labels = self.plugin.revise(earlier[-1], self.model, step)
            labels = outputs.one_for_each(labels, part, self.plugin, title, step)
            outputs.write_labels(folder, labels, self.task, self.plugin)

        done, folders = self._in_parts("predict", Affects.DECISION, images, inputs, work)
        labels = outputs.read_labels(folders)
        return Output(done, Predictions(name=self.label, images=images, labels=labels))

    def _fit(
        self, data: TrainingData, inputs: Sequence[Predictions[Any]], folder: Path, step: Context
    ) -> None:
        if not self.learns:
            return
        if isinstance(self.plugin, Ensembler):
            self.plugin.fit(data, inputs, folder, step)
        else:
            self.plugin.fit(data, inputs[-1], folder, step)


def _concepts_in(folder: Path) -> Concepts:
    return tuple(json.loads((folder / "concepts.json").read_bytes()))
