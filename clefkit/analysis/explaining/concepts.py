"""Chooses the concepts to explain for an image, and says how a run scores them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from clefkit.analysis.explaining.occlusion import Floats
from clefkit.analysis.explaining.results import Status
from clefkit.analysis.explaining.targets import Targets, checked_array, overrides_only_prediction
from clefkit.api import ConceptGradients, Concepts, Context, Predictions
from clefkit.errors import UsageError
from clefkit.pipeline import confidence
from clefkit.pipeline.stages.chain import Chain
from clefkit.pipeline.stages.kinds import ScoreEnsemblerStage
from clefkit.pipeline.stages.stage import Output, Stage
from clefkit.store.keys import digest

_NEAR_MISSES, _LOWEST_NEAR_SCORE = 3, 0.01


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
    predicted: Concepts, requested: Concepts, scores: Mapping[str, float]
) -> dict[str, Status]:
    chosen: dict[str, Status] = dict.fromkeys(predicted, "predicted")
    for cui in requested:
        chosen.setdefault(cui, "requested")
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
        return confidence.stage_scores(output, self.concepts)

    def run_scores(self, chain: Chain, outputs: Sequence[Output]) -> Floats:
        return confidence.run_scores(chain, outputs, self.concepts)

    def predicted_by(self, predictions: Predictions[Any]) -> list[bool]:
        return [cui in predictions.labels[0] for cui in self.concepts]

    def contributions(self, chain: Chain, outputs: Sequence[Output]) -> Floats:
        """Under a mean, the fall in score without a member. Under a vote, the member's vote."""
        members = outputs[: len(chain.members)]
        scores = np.vstack([self.member_scores(one) for one in members])
        ensembler = next(
            (one for one in chain.stages if isinstance(one, ScoreEnsemblerStage)), None
        )
        if ensembler is None:
            found = np.array([self.predicted_by(one.predictions) for one in members], np.float32)
        else:
            without = [
                ensembler.predict([self.image], [_zeroed(o) if o is one else o for o in members])
                for one in members
            ]
            rest = np.vstack([self.member_scores(one) for one in without])
            found = (self.run_scores(chain, outputs) - rest).clip(min=0)
        return np.where(found.any(axis=0), found, scores)

    def gradient_maps(self, stage: Stage[Any], context: Context) -> Sequence[ArrayLike] | None:
        plugin = stage.plugin
        if not isinstance(plugin, ConceptGradients) or overrides_only_prediction(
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
            maps = checked_array(maps, len(known), 3, "concept_maps", stage)
            by_concept.update(zip(known, maps, strict=True))
        return [by_concept.get(cui, [[0]]) for cui in self.concepts]


def _zeroed(output: Output) -> Output:
    predictions, scores = output.predictions, output.predictions.scores
    zeros = scores and replace(scores, values=np.zeros_like(scores.values))
    return Output(digest([output.id, "zeroed"]), replace(predictions, labels=[()], scores=zeros))
