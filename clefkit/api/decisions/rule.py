"""The decision rule of a tagger or score ensembler: its options, tuning and application."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from clefkit.api.plugin import Affects, Plugin
from clefkit.api.records import MOST_CONCEPTS, Concepts, ConceptScores

Probability = Annotated[float, Field(ge=0, le=1)]
Count = Annotated[int, Field(ge=1, le=MOST_CONCEPTS)]
Rule = Literal["threshold", "per-label", "top-k", "expected-f1"]


class DecisionRule(Plugin):
    """The options and methods by which scores become concept sets."""

    decide: Annotated[Rule, Affects.DECISION] = "threshold"
    """How scores become concepts: `threshold`, `per-label`, `top-k` or `expected-f1`."""
    threshold: Annotated[Probability | Literal["auto"], Affects.DECISION] = "auto"
    """Assign the concepts that score above this; `auto` takes the best one on the tune split."""
    threshold_range: Annotated[tuple[Probability, Probability], Affects.DECISION] = (0.1, 0.7)
    """The lowest and highest threshold that `auto` and `per-label` try, in steps of 0.01."""
    shrinkage: Annotated[float, Affects.DECISION] = Field(default=50.0, ge=0)
    """For `per-label`: with this many tune images, a concept moves halfway to its own threshold."""
    top_k: Annotated[Count | Literal["auto"], Affects.DECISION] = "auto"
    """For `top-k`: how many concepts each image gets; `auto` takes the best k on the tune split."""
    min_concepts: Annotated[int, Affects.DECISION] = Field(default=0, ge=0, le=MOST_CONCEPTS)
    """Always assign this many of an image's highest-scoring concepts."""

    @field_validator("threshold_range")
    @classmethod
    def _check_range(cls, bounds: tuple[float, float]) -> tuple[float, float]:
        if bounds[0] > bounds[1]:
            raise ValueError("give the lowest threshold first")
        return bounds

    @model_validator(mode="after")
    def _check_rule(self) -> Self:
        if self.threshold != "auto" and self.decide not in ("threshold", "per-label"):
            raise ValueError(f"decide={self.decide} uses no threshold: add decide=threshold")
        if self.top_k != "auto" and self.decide != "top-k":
            raise ValueError(f"decide={self.decide} uses no top_k: add decide=top-k")
        if self.top_k != "auto" and self.top_k < self.min_concepts:
            raise ValueError("top_k is less than min_concepts")
        return self

    def tune(self, scores: ConceptScores, gold: Sequence[Concepts]) -> Mapping[str, Any]:
        """Choose, on the tune split, the JSON values that `assign` needs."""
        from clefkit.api.decisions import expected, ranking, thresholds  # They load NumPy.

        fewest = self.min_concepts
        if self.decide == "expected-f1":
            return {"calibration": expected.calibrate(scores, gold)}
        if self.decide == "top-k":
            if self.top_k == "auto":
                return {"top_k": ranking.search_top_k(scores, gold, fewest)}
            return {"top_k": self.top_k}
        grid, threshold = thresholds.threshold_grid(*self.threshold_range), self.threshold
        if threshold == "auto":
            threshold = thresholds.search_threshold(scores, gold, grid, fewest)
        if self.decide == "threshold":
            return {"threshold": threshold}
        per_label = thresholds.search_per_label(
            scores, gold, grid, fewest, start=threshold, shrinkage=self.shrinkage
        )
        return {"threshold": threshold, "per_label": per_label}

    def assign(self, scores: ConceptScores, tuned: Mapping[str, Any]) -> Iterable[Concepts]:
        """Yield each image's concepts, highest score first."""
        from clefkit.api.decisions import expected, ranking, thresholds

        if self.decide == "expected-f1":
            return list(expected.best_sets(scores, tuned["calibration"], self.min_concepts))
        if self.decide == "top-k":
            ranked = ranking.top_columns(scores.values, tuned["top_k"])
            return [ranking.cuis_at(scores.concepts, columns) for columns in ranked]
        per_label = tuned.get("per_label", {})
        limits = [per_label.get(cui, tuned["threshold"]) for cui in scores.concepts]
        return list(thresholds.concepts_above(scores, limits, self.min_concepts))
