"""The stage of each kind of plugin."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, cast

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
    RemoteCaptioner,
    ScoreEnsembler,
    Tagger,
    TrainingData,
)
from clefkit.api.stopwatch import UntimedError
from clefkit.distributed.group import current_group
from clefkit.errors import ClefkitError
from clefkit.loader.origins import UntrustedError, origins_of, require_allowed
from clefkit.pipeline.stages import outputs
from clefkit.pipeline.stages.fit_data import FitData
from clefkit.pipeline.stages.keys import images_key
from clefkit.pipeline.stages.outputs import Results
from clefkit.pipeline.stages.stage import Output, S, Stage
from clefkit.store.files import write_json

Scored = tuple[str, ConceptScores]
"""The ID of the step that made some scores, and those scores."""


def is_fixed(rule: DecisionRule) -> bool:
    """Say whether the options leave nothing to choose on the tune split."""
    if rule.decide == "top-k":
        return rule.top_k != "auto"
    return rule.decide == "threshold" and rule.threshold != "auto"


class DecidingStage(Stage[S]):
    """Scores each concept, then picks concepts by a decision rule that is tuned on tune."""

    @property
    def rule(self) -> DecisionRule:
        return cast(DecisionRule, self.plugin)

    def predict(self, images: Sequence[ImageFile], inputs: Sequence[Output]) -> Output:
        scores_id, scores = self._scores(images, inputs)

        def work(folder: Path, step: Context) -> None:
            decided = self.rule.assign(scores, self.tuned)
            results = Results(self.plugin, "assign", decided, images, "Deciding", step)
            results.write_labels(folder, self.task)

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
            step.record(tuned=outputs.checked_tuning(self.rule, self.rule.tune(scores, gold)))

        self.tuned = self._run_step("tune", Affects.DECISION, scores_id, work).facts["tuned"]

    def _has_tune_rows(self, data: FitData, inputs: Sequence[Output]) -> bool:
        return all(output.predictions.images for output in inputs)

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
            Results(self.plugin, "score", rows, part, title, step).write_scores(folder, concepts)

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
            members = [output.predictions.of(images) for output in inputs]
            merged = outputs.checked_merge(
                self.plugin, self.plugin.merge(members, self.model, step)
            )
            results = Results(self.plugin, "merge", merged.values, images, self.label, step)
            results.write_scores(folder, merged.concepts)
            write_json(folder / "concepts.json", merged.concepts)

        upstream = [[output.id for output in inputs], images_key(images)]
        done = self._run_step("score", Affects.PREDICTION, upstream, work, images)
        return done.id, outputs.read_scores([done.folder], outputs.read_concepts(done.folder))


class CaptionerStage(Stage[Captioner]):
    def predict(self, images: Sequence[ImageFile], inputs: Sequence[Output]) -> Output:
        def work(part: Sequence[ImageFile], title: str, folder: Path, step: Context) -> None:
            per_image = self.plugin.caption(part, self.model, step)
            Results(self.plugin, "caption", per_image, part, title, step).write_candidates(folder)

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
            earlier = [output.predictions.of(part) for output in inputs]
            if isinstance(self.plugin, Ensembler):
                method, labels = "combine", self.plugin.combine(earlier, self.model, step)
            else:
                method, labels = "revise", self.plugin.revise(earlier[-1], self.model, step)
            Results(self.plugin, method, labels, part, title, step).write_labels(folder, self.task)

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


class RemoteStage(CaptionerStage):
    """Lets images go only to a server that the user named or trusted, and names it first."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._remote = plugin = cast(RemoteCaptioner, self.plugin)
        self._announced = False
        self._untrusted: UntrustedError | None = None
        """If set, the stage can use only its stored replies."""
        origin = next((stated for stated in origins_of(plugin) if "url" in stated.options), None)
        subject = origin.server(plugin.url) if origin else plugin.url
        try:
            require_allowed(subject, f"the server {plugin.url} to caption your images", origin)
        except UntrustedError as error:
            if type(plugin).has_replies is RemoteCaptioner.has_replies:
                raise
            self._untrusted = error

    def prepare(self) -> None:
        self.announce()
        super().prepare()

    def predict(self, images: Sequence[ImageFile], inputs: Sequence[Output]) -> Output:
        self.announce()
        current_group().barrier()  # Only the main process reports, so the others wait for it.
        return super().predict(images, inputs)

    def announce(self) -> None:
        if self._announced:
            return
        self._announced = True
        plugin, reporter = self._remote, self.cache.reporter
        if self._untrusted:
            reporter.note(f"{plugin.name} can use only its stored replies. {self._untrusted}")
            return
        notice = f"{plugin.name} sends images and their prompts to {plugin.url}"
        if plugin.is_local:
            reporter.note(f"{notice}, on this machine.")
            return
        if plugin.url.startswith("http:"):
            notice += ", unencrypted"
        # A warning, since a Python call shows no notes unless logging is set up.
        reporter.warn(f"{notice}. Check that the data's licence lets you pass them on.")

    def _run_in_parts(
        self,
        kind: str,
        affects: Affects,
        images: Sequence[ImageFile],
        inputs: Sequence[Output],
        work: Callable[[Sequence[ImageFile], str, Path, Context], None],
    ) -> tuple[str, list[Path]]:
        def guarded(part: Sequence[ImageFile], title: str, folder: Path, step: Context) -> None:
            if self.cache.stopwatch:
                raise UntimedError
            if self._untrusted and not self._remote.has_replies(part, self.model, step):
                raise self._untrusted
            work(part, title, folder, step)

        return super()._run_in_parts(kind, affects, images, inputs, guarded)
