"""The stage of each kind of plugin."""

from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

from clefkit.api import (
    Affects,
    Captioner,
    ConceptScores,
    Context,
    DecisionRule,
    Ensembler,
    ImageFile,
    PostProcessor,
    Predictions,
    ScoreEnsembler,
    Tagger,
    TrainingData,
)
from clefkit.errors import ClefkitError
from clefkit.pipeline.stages import outputs
from clefkit.pipeline.stages.external_members import ScoresMember
from clefkit.pipeline.stages.fit_data import FitData
from clefkit.pipeline.stages.keys import images_key
from clefkit.pipeline.stages.stage import Output, Stage
from clefkit.store.files import write_json

D = TypeVar("D", Tagger, ScoreEnsembler, ScoresMember)
Scored = tuple[str, ConceptScores]
"""The ID of the step that made some scores, and those scores."""


def is_fixed(rule: DecisionRule) -> bool:
    """Say whether the options leave nothing to choose on the tune split."""
    if rule.decide == "top-k":
        return rule.top_k != "auto"
    return rule.decide == "threshold" and rule.threshold != "auto"


class DecidingStage(Stage[D]):
    """Scores each concept, then picks concepts by a decision rule that is tuned on tune."""

    def predict(self, images: Sequence[ImageFile], inputs: Sequence[Output]) -> Output:
        scores_id, scores = self._scores(images, inputs)

        def work(folder: Path, step: Context) -> None:
            decided = self.plugin.assign(scores, self.tuned)
            checked = outputs.one_per_image(decided, images, self.plugin, "Deciding", step)
            outputs.write_labels(folder, checked, self.task, self.plugin)

        done = self._run_step("predict", Affects.DECISION, [scores_id, self.tuned], work)
        labels = outputs.read_labels([done.folder])
        return Output(
            done.id, Predictions(name=self.label, images=images, labels=labels, scores=scores)
        )

    def _tune(self, data: FitData, inputs: Sequence[Output]) -> None:
        # Only a fixed rule gets here without rows for tune.
        count = len(data.tune_images) if self._has_tune_rows(data, inputs) else 0
        scores_id, scores = self._scores(data.tune_images[:count], inputs)
        gold = [example.concepts for example in data.training.tune[:count]]

        def work(folder: Path, step: Context) -> None:
            step.record(tuned=dict(self.plugin.tune(scores, gold)))

        self.tuned = self._run_step("tune", Affects.DECISION, scores_id, work).facts["tuned"]

    def _has_tune_rows(self, data: FitData, inputs: Sequence[Output]) -> bool:
        return all(one.predictions.images for one in inputs)

    @abstractmethod
    def _scores(self, images: Sequence[ImageFile], inputs: Sequence[Output]) -> Scored: ...


class TaggerStage(DecidingStage[Tagger]):
    def _select_concepts(self, data: FitData) -> FitData:
        fewest = self.plugin.min_count
        return data.with_min_count(fewest) if fewest > 1 else data

    def _fit_plugin(
        self, data: TrainingData, inputs: Sequence[Predictions[Any]], folder: Path, step: Context
    ) -> None:
        if not data.concepts:
            raise ClefkitError("No training image has a concept, so there is nothing to learn.")
        self.plugin.fit(data, folder, step)

    def _scores(self, images: Sequence[ImageFile], inputs: Sequence[Output]) -> Scored:
        concepts = self.concepts

        def work(part: Sequence[ImageFile], title: str, folder: Path, step: Context) -> None:
            rows = self.plugin.score(part, self.model, step)
            rows = outputs.one_per_image(rows, part, self.plugin, title, step)
            outputs.write_scores(folder, rows, len(part), concepts, self.plugin)

        done, folders = self._run_in_parts("score", Affects.PREDICTION, images, [], work)
        return done, outputs.read_scores(folders, concepts)


class ScoreEnsemblerStage(DecidingStage[ScoreEnsembler]):
    @property
    def fits_on_predictions(self) -> bool:
        return True

    @property
    def needs_tune(self) -> bool:
        return self.plugin.needs_tune() or not is_fixed(self.plugin)

    def _fit_plugin(
        self, data: TrainingData, inputs: Sequence[Predictions[Any]], folder: Path, step: Context
    ) -> None:
        self.plugin.fit(data, inputs, folder, step)

    def _scores(self, images: Sequence[ImageFile], inputs: Sequence[Output]) -> Scored:
        def work(folder: Path, step: Context) -> None:
            members = [one.predictions.of(images) for one in inputs]
            merged = self.plugin.merge(members, self.model, step)
            rows = outputs.one_per_image(merged.values, images, self.plugin, self.label, step)
            outputs.write_scores(folder, rows, len(images), merged.concepts, self.plugin)
            write_json(folder / "concepts.json", merged.concepts)

        upstream = [[one.id for one in inputs], images_key(images)]
        done = self._run_step("score", Affects.PREDICTION, upstream, work, images)
        return done.id, outputs.read_scores([done.folder], outputs.read_concepts(done.folder))


class CaptionerStage(Stage[Captioner]):
    def predict(self, images: Sequence[ImageFile], inputs: Sequence[Output]) -> Output:
        def work(part: Sequence[ImageFile], title: str, folder: Path, step: Context) -> None:
            per_image = self.plugin.caption(part, self.model, step)
            per_image = outputs.one_per_image(per_image, part, self.plugin, title, step)
            outputs.write_candidates(folder, per_image, self.plugin)

        done, folders = self._run_in_parts("predict", Affects.DECISION, images, [], work)
        per_image = outputs.read_labels(folders)
        labels = [candidates[0] for candidates in per_image]
        return Output(
            done, Predictions(name=self.label, images=images, labels=labels, candidates=per_image)
        )

    def _fit_plugin(
        self, data: TrainingData, inputs: Sequence[Predictions[Any]], folder: Path, step: Context
    ) -> None:
        self.plugin.fit(data, folder, step)


class LabelStage(Stage[Ensembler | PostProcessor]):
    """An ensembler of labels, which reads all members', or a post-processor of the last stage's."""

    @property
    def fits_on_predictions(self) -> bool:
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
            labels = outputs.one_per_image(labels, part, self.plugin, title, step)
            outputs.write_labels(folder, labels, self.task, self.plugin)

        done, folders = self._run_in_parts("predict", Affects.DECISION, images, inputs, work)
        labels = outputs.read_labels(folders)
        return Output(done, Predictions(name=self.label, images=images, labels=labels))

    def _fit_plugin(
        self, data: TrainingData, inputs: Sequence[Predictions[Any]], folder: Path, step: Context
    ) -> None:
        if not self.fits_on_predictions:
            return
        if isinstance(self.plugin, Ensembler):
            self.plugin.fit(data, inputs, folder, step)
        else:
            self.plugin.fit(data, inputs[-1], folder, step)
