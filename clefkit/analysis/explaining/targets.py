"""What is explained for an image (its concepts, or its caption's phrases), and their scores."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from clefkit.analysis.explaining.occlusion import Floats
from clefkit.analysis.explaining.results import Status
from clefkit.api import (
    ConceptGradients,
    Concepts,
    Context,
    Ensembler,
    ImageFile,
    PhraseGradients,
    Predictions,
)
from clefkit.api.phrases import Phrase
from clefkit.api.returns import described, wrong_return
from clefkit.errors import UsageError
from clefkit.pipeline import results
from clefkit.pipeline.stages.chain import Chain
from clefkit.pipeline.stages.kinds import ScoreEnsemblerStage
from clefkit.pipeline.stages.stage import Output, Stage
from clefkit.pipeline.stored_run import RunOutput
from clefkit.store.keys import digest

_NEAR_MISSES, _LOWEST_NEAR_SCORE = 3, 0.01


@dataclass(frozen=True)
class Targets(ABC):
    """What one image's explanation is about.

    Scores are from 0 to 1, as images x targets. `outputs` has one for each stage of `chain`.
    """

    image: ImageFile
    averages_members: ClassVar[bool] = False
    """Whether faithfulness is tested on the members' mean score, without the later stages."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def member_scores(self, output: Output) -> Floats: ...

    @abstractmethod
    def run_scores(self, chain: Chain, outputs: Sequence[Output]) -> Floats: ...

    @abstractmethod
    def predicted_by(self, predictions: Predictions[Any]) -> list[bool]:
        """Say for each target whether the first image's label has it."""

    @abstractmethod
    def contributions(self, chain: Chain, outputs: Sequence[Output]) -> Floats:
        """Return members x targets: what each member adds for this image, on any scale."""

    @abstractmethod
    def gradient_maps(self, stage: Stage[Any], context: Context) -> Sequence[ArrayLike] | None:
        """Return a member's own map for each target, or None if it offers none."""

    def own_scores(self, stage: Stage[Any], images: Sequence[ImageFile]) -> Floats | None:
        """Return finer scores than a member's predictions give, if it offers any."""
        return None


def _overrides_only_prediction(stage: Stage[Any], optional: str, predicting: str) -> bool:
    """Say whether a subclass predicts in its own way, but keeps its base's optional method."""
    defines = ({optional, predicting} & vars(cls).keys() for cls in type(stage.plugin).__mro__)
    return optional not in next(filter(None, defines))


def _checked_array(
    given: ArrayLike, rows: int, axes: int, method: str, stage: Stage[Any], columns: int = 0
) -> Floats:
    try:
        values = np.asarray(given, dtype=np.float32)
    except (TypeError, ValueError, RuntimeError):  # torch raises the last.
        values = np.empty(0, dtype=np.float32)
    has_shape = values.ndim == axes and len(values) == rows and values.size
    has_shape = has_shape and columns in (0, values.shape[1])
    if not (has_shape and np.isfinite(values).all()):
        needed = f"a {axes}-D array of finite numbers, of length {rows}"
        needed += f" and with {columns} columns" if columns else ""
        raise wrong_return(stage.plugin, method, described(given), needed)
    return values


def requested_concepts(
    given: Sequence[str], scored: Concepts, names: Mapping[str, str]
) -> Concepts:
    """Return the CUIs that the user gave, which may be joined by commas or semicolons."""
    parts = (part.strip() for text in given for part in text.replace(";", ",").split(","))
    cuis = list(filter(None, parts))
    if unknown := next((cui for cui in cuis if cui.upper() not in scored), None):
        hint = "--concept takes the CUI of a concept that the run has learned."
        if similar := [cui for cui in scored if unknown.lower() in names.get(cui, "").lower()]:
            nearest = min(similar, key=lambda cui: len(names[cui]))
            hint = f"Did you mean {nearest} ({names[nearest]})?"
        raise UsageError(
            f"The run gives no score to '{unknown}', so it cannot be explained. {hint}"
        )
    return tuple(cui.upper() for cui in cuis)


def choose_concepts(
    predicted: Concepts, requested: Concepts, gold: Concepts, scores: Mapping[str, float]
) -> dict[str, Status]:
    chosen: dict[str, Status] = dict.fromkeys(predicted, "predicted")
    for cui in requested:
        chosen.setdefault(cui, "requested")
    for cui in filter(scores.__contains__, gold):
        chosen.setdefault(cui, "missed")
    others = (cui for cui in scores if scores[cui] >= _LOWEST_NEAR_SCORE and cui not in predicted)
    for cui in sorted(others, key=lambda cui: -scores[cui])[:_NEAR_MISSES]:
        chosen.setdefault(cui, "near miss")
    return chosen


@dataclass(frozen=True)
class ConceptTargets(Targets):
    concepts: Concepts

    def __len__(self) -> int:
        return len(self.concepts)

    def member_scores(self, output: Output) -> Floats:
        return results.stage_scores(output, self.concepts)

    def run_scores(self, chain: Chain, outputs: Sequence[Output]) -> Floats:
        return results.run_scores(chain, outputs, self.concepts)

    def predicted_by(self, predictions: Predictions[Any]) -> list[bool]:
        return [cui in predictions.labels[0] for cui in self.concepts]

    def contributions(self, chain: Chain, outputs: Sequence[Output]) -> Floats:
        """Return each member's vote or, under a mean, the fall in score without it."""
        members = outputs[: len(chain.members)]
        scores = np.vstack([self.member_scores(member) for member in members])
        means = [stage for stage in chain.stages if isinstance(stage, ScoreEnsemblerStage)]
        if not means:
            votes = [self.predicted_by(member.predictions) for member in members]
            found = np.array(votes, np.float32)
        else:
            without = [
                means[0].predict([self.image], _zeroing(member, members)) for member in members
            ]
            rest = np.vstack([self.member_scores(output) for output in without])
            found = (self.run_scores(chain, outputs) - rest).clip(min=0)
        return np.where(found.any(axis=0), found, scores)

    def gradient_maps(self, stage: Stage[Any], context: Context) -> Sequence[ArrayLike] | None:
        plugin = stage.plugin
        if not isinstance(plugin, ConceptGradients) or _overrides_only_prediction(
            stage, "concept_maps", "score"
        ):
            return None
        column_of = {cui: column for column, cui in enumerate(stage.concepts)}
        known = [cui for cui in self.concepts if cui in column_of]
        by_concept: dict[str, ArrayLike] = {}
        if known:
            columns = [column_of[cui] for cui in known]
            if (maps := plugin.concept_maps(self.image, columns, stage.model, context)) is None:
                return None
            maps = _checked_array(maps, len(known), 3, "concept_maps", stage)
            by_concept.update(zip(known, maps, strict=True))
        return [by_concept.get(cui, [[0]]) for cui in self.concepts]


def _zeroing(member: Output, members: Sequence[Output]) -> list[Output]:
    """Return the members' outputs, with this member's scores set to 0."""
    predictions, scores = member.predictions, member.predictions.scores
    zeros = scores and replace(scores, values=np.zeros_like(scores.values))
    zeroed = Output(digest([member.id, "zeroed"]), replace(predictions, labels=[()], scores=zeros))
    return [zeroed if other is member else other for other in members]


@dataclass(frozen=True)
class PhraseTargets(Targets):
    """The phrases of one image's caption, scored by their probability or by who has their words."""

    caption: str
    phrases: Sequence[Phrase]
    # The final caption keeps a phrase or loses it, so most boxes would tie.
    averages_members = True

    def __len__(self) -> int:
        return len(self.phrases)

    def member_scores(self, output: Output) -> Floats:
        return np.stack([self._shares(captions).mean(axis=0) for captions in _candidates(output)])

    def run_scores(self, chain: Chain, outputs: Sequence[Output]) -> Floats:
        return self._shares(outputs[-1].predictions.labels)

    def predicted_by(self, predictions: Predictions[Any]) -> list[bool]:
        return [phrase.is_in(predictions.labels[0]) for phrase in self.phrases]

    def contributions(self, chain: Chain, outputs: Sequence[Output]) -> Floats:
        members = outputs[: len(chain.members)]
        return np.vstack([self.member_scores(member) for member in members])

    def gradient_maps(self, stage: Stage[Any], context: Context) -> list[Floats] | None:
        if (plugin := _with_gradients(stage)) is None:
            return None
        maps = plugin.phrase_maps(self.image, self.caption, self._spans, stage.model, context)
        if maps is None:
            return None
        return list(_checked_array(maps, len(self), 3, "phrase_maps", stage))

    def own_scores(self, stage: Stage[Any], images: Sequence[ImageFile]) -> Floats | None:
        if (plugin := _with_gradients(stage)) is None:
            return None
        with stage.context() as step:
            found = plugin.phrase_probabilities(
                images, self.caption, self._spans, stage.model, step
            )
        return _checked_array(found, len(images), 2, "phrase_probabilities", stage, len(self))

    @property
    def _spans(self) -> list[tuple[int, int]]:
        return [phrase.spans[0] for phrase in self.phrases]

    def _shares(self, captions: Sequence[str]) -> Floats:
        shares = [[phrase.share_in(caption) for phrase in self.phrases] for caption in captions]
        return np.array(shares, dtype=np.float32)


def draft_of(chain: Chain, outputs: Sequence[Output]) -> str:
    """Return the first image's caption as it was before any post-processor."""
    is_ensemble = any(isinstance(stage.plugin, Ensembler) for stage in chain.stages)
    output = outputs[len(chain.members) if is_ensemble else 0]
    if isinstance(output, RunOutput):
        return draft_of(output.chain, output.outputs)
    return str(output.predictions.labels[0])


def other_candidates(chain: Chain, outputs: Sequence[Output]) -> list[str]:
    """Return the first image's candidates but the draft, which is no evidence for itself."""
    members = outputs[: len(chain.members)]
    offered = [caption for member in members for caption in _candidates(member)[0]]
    if (draft := draft_of(chain, outputs)) in offered:
        offered.remove(draft)
    return [caption for caption in offered if caption]


def _with_gradients(stage: Stage[Any]) -> PhraseGradients | None:
    if isinstance(stage.plugin, PhraseGradients) and not _overrides_only_prediction(
        stage, "phrase_maps", "caption"
    ):
        return stage.plugin
    return None


def _candidates(output: Output) -> Sequence[Sequence[str]]:
    if isinstance(output, RunOutput):
        by_member = map(_candidates, output.outputs[: len(output.chain.members)])
        return [
            [caption for captions in own for caption in captions]
            for own in zip(*by_member, strict=True)
        ]
    return output.predictions.candidates or [[label] for label in output.predictions.labels]
