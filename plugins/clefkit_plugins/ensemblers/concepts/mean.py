"""The weighted mean of the members' scores."""

import json
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import NonNegativeFloat, field_validator

from clefkit.api import ConceptScores, Context, ScoreEnsembler, TrainingData, UsageError
from clefkit_plugins.ensemblers.concepts.blend import (
    Members,
    Mix,
    blend,
    common_columns,
    compute_moments,
    normalised,
)

_MODEL = "weights.json"


class WeightedMean(ScoreEnsembler):
    """Merges scores by a saved weight for each member. Subclasses choose the weights."""

    def _save_weights(
        self, weights: Mix, data: TrainingData, members: Members, folder: Path, context: Context
    ) -> str:
        """Save and record the weights. Return them as text, such as "0.7 cnn + 0.3 knn"."""
        model = {"weights": weights.tolist(), "concepts": common_columns(members, data.concepts)}
        (folder / _MODEL).write_text(json.dumps(model), encoding="ascii")
        pairs = zip(members, weights, strict=True)
        summary = " + ".join(f"{weight:.2g} {member.name}" for member, weight in pairs if weight)
        context.record(mix=summary, member_weights=weights.tolist())
        return summary

    def merge(self, members: Members, folder: Path, context: Context) -> ConceptScores:
        model = json.loads((folder / _MODEL).read_bytes())
        concepts = tuple(model["concepts"])
        for member, weight in zip(members, model["weights"], strict=True):
            if weight and (lost := sorted(set().union(*member.labels).difference(concepts))):
                context.warn(
                    f"{self.name} leaves out {len(lost):,} of the concepts of {member.name}, such "
                    f"as {lost[0]}: no training image has them and no member scores them."
                )
        return blend(members, np.array(model["weights"]), concepts)


class Mean(WeightedMean):
    """Averages the members' scores with weights learned on tune, then applies a decision rule."""

    name = "mean"

    weighting: Literal["learned", "equal"] | tuple[NonNegativeFloat, ...] = "learned"
    """The members' weights: `learned` on the tune split, `equal`, or one each, such as 2,1,1."""

    @field_validator("weighting", mode="before")
    @classmethod
    def _split_commas(cls, value: Any) -> Any:
        is_list = isinstance(value, str) and value not in ("learned", "equal")
        return value.split(",") if is_list else value

    @field_validator("weighting")
    @classmethod
    def _check_not_all_zero(cls, weighting: Any) -> Any:
        if not any(weighting):
            raise ValueError("give some member a weight above 0")
        return weighting

    def check_members(self, count: int) -> None:
        if isinstance(self.weighting, tuple) and len(self.weighting) != count:
            raise UsageError(
                f"mean has {len(self.weighting)} weights for {count} members. Give one for each "
                "member, counting every seed and fold."
            )

    def needs_tune(self) -> bool:
        return self.weighting == "learned"

    def fit(self, data: TrainingData, members: Members, folder: Path, context: Context) -> None:
        self.check_members(len(members))
        if self.weighting == "learned":
            gold = [example.concepts for example in data.tune]
            concepts = common_columns(members, data.concepts)
            weights = compute_moments(members, gold, concepts, range(len(gold))).best_weights()
        elif self.weighting == "equal":
            weights = normalised([1] * len(members))
        else:
            weights = normalised(self.weighting)
        summary = self._save_weights(weights, data, members, folder, context)
        unused = [one.name for one, weight in zip(members, weights, strict=True) if not weight]
        without = f"; no weight for {', '.join(unused)}" if unused else ""
        context.note(f"{self.name}: {summary}{without}")
