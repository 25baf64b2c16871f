"""The decision rule of a tagger or score ensembler: its options, tuning and application."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field, field_validator, model_validator

from clefkit.api.citations import Citation, cite
from clefkit.api.idle import in_effect
from clefkit.api.plugin import Affects, Plugin
from clefkit.api.records import MOST_CONCEPTS, Concepts, ConceptScores

Probability = Annotated[float, Field(ge=0, le=1)]
Count = Annotated[int, Field(ge=1, le=MOST_CONCEPTS)]
Fewest = Annotated[int, Field(ge=0, le=MOST_CONCEPTS)]
Rule = Literal["threshold", "per-label", "top-k", "expected-f1"]

# The options that each rule uses. `auto` is the rule of `select`, which tries the others.
_USES: Mapping[str, set[str]] = {
    "expected-f1": set(),
    "threshold": {"threshold", "threshold_range"},
    "per-label": {"threshold", "threshold_range", "shrinkage"},
    "top-k": {"top_k"},
    "auto": {"threshold_range", "shrinkage"},
}
_RULE_OPTIONS = ("threshold", "threshold_range", "shrinkage", "top_k")


class DecisionRule(Plugin):
    """The options and methods by which scores become concept sets.

    `expected-f1` calibrates all scores by one isotonic regression on tune. It takes an image's 100
    highest-scoring concepts as independent candidates, and computes the expected F1 of each top k
    without sampling. Gold concepts outside the candidates still cost recall: their number is taken
    to be Poisson, with its mean from tune.

    `per-label` starts every concept at the global threshold, and tunes each once, commonest first.
    A threshold moves n / (n + `shrinkage`) of the way to its best value, where n counts the tune
    images that have the concept or are assigned it. A move is kept only if it raises F1 on tune.

    Under every rule, equal scores rank in the order of their columns, which a tagger sorts by CUI.
    """

    decide: Annotated[Rule, Affects.DECISION] = "expected-f1"
    """How scores become concepts: `expected-f1`, `threshold`, `per-label` or `top-k`. If it is not
    given, an option of another rule, such as threshold=0.5, chooses that rule."""
    threshold: Annotated[Probability | Literal["auto"], Affects.DECISION] = "auto"
    """Assign the concepts that score above this; `auto` takes the best one on the tune split."""
    threshold_range: Annotated[tuple[Probability, Probability], Affects.DECISION] = (0.01, 0.99)
    """The lowest and highest threshold that `auto` and `per-label` try, in steps of 0.01."""
    shrinkage: Annotated[float, Affects.DECISION] = Field(default=50.0, ge=0)
    """For `per-label`: with this many tune images, a concept moves halfway to its own threshold."""
    top_k: Annotated[Count | Literal["auto"], Affects.DECISION] = "auto"
    """For `top-k`: how many concepts each image gets; `auto` takes the best k on the tune split."""
    min_concepts: Annotated[Fewest | Literal["auto"], Affects.DECISION] = "auto"
    """Always assign this many of an image's highest-scoring concepts. `auto` is 1, unless you give
    the threshold or some tune image has no concept."""

    @model_validator(mode="before")
    @classmethod
    def _choose_rule(cls, options: Any) -> Any:
        """Without `decide`, take the first rule that uses the given options."""
        if not isinstance(options, dict) or "decide" in options:
            return options
        own, usual = cls.model_fields, DecisionRule.model_fields
        default, given = own["decide"].default, [key for key in options if key in _RULE_OPTIONS]
        if default == usual["decide"].default:  # A subclass's own default counts as given.
            given[:0] = [key for key in _RULE_OPTIONS if own[key].default != usual[key].default]
        # Of options that no one rule uses together, the later win. The others are then idle.
        rule = next(
            rule
            for start in range(len(given) + 1)
            for rule in (default, *get_args(Rule))
            if _uses(rule).issuperset(given[start:])
        )
        return options if rule == default else options | {"decide": rule}

    @field_validator("threshold_range")
    @classmethod
    def _check_range(cls, bounds: tuple[float, float]) -> tuple[float, float]:
        if bounds[0] > bounds[1]:
            raise ValueError("give the lowest threshold first")
        return bounds

    @model_validator(mode="after")
    def _check_top_k(self) -> Self:
        if self.decide == "top-k" and self.top_k != "auto" and self.top_k < self._fewest:
            raise ValueError("top_k is less than min_concepts")
        return self

    def idle_options(self) -> dict[str, str]:
        idle = super().idle_options()
        if self.decide == "threshold" and self.threshold != "auto":
            idle["threshold_range"] = "matters only with threshold=auto"
        for key in _RULE_OPTIONS:
            if key not in _uses(self.decide):
                owner = next(rule for rule in _USES if key in _USES[rule])
                idle[key] = f"has no effect with decide={self.decide}: give decide={owner}"
        return idle

    def citations(self) -> list[Citation]:
        keys = ["ye2012fmeasure"] if in_effect(self, "decide") == "expected-f1" else []
        return super().citations() + cite(*keys)

    def tune(self, scores: ConceptScores, gold: Sequence[Concepts]) -> Mapping[str, Any]:
        """Choose, on the tune split, the JSON values that `assign` needs."""
        from clefkit.api import cutoffs  # It loads NumPy.

        fewest = self._fewest
        if self.decide == "expected-f1":
            return {"calibration": cutoffs.calibrate(scores, gold)}
        if self.decide == "top-k":
            if self.top_k == "auto":
                return {"top_k": cutoffs.search_top_k(scores, gold, fewest)}
            return {"top_k": self.top_k}
        tuned: dict[str, Any] = {"threshold": self.threshold}
        grid = cutoffs.threshold_grid(*self.threshold_range)
        if self.threshold == "auto":
            if self.min_concepts == "auto" and all(gold):  # An empty set would always score 0.
                fewest = tuned["min_concepts"] = 1
            tuned["threshold"] = cutoffs.search_threshold(scores, gold, grid, fewest)
        if self.decide == "per-label":
            tuned["per_label"] = cutoffs.search_per_label(
                scores, gold, grid, fewest, start=tuned["threshold"], shrinkage=self.shrinkage
            )
        return tuned

    def assign(self, scores: ConceptScores, tuned: Mapping[str, Any]) -> Iterable[Concepts]:
        """Yield each image's concepts by what `tune` returned, highest score first."""
        from clefkit.api import cutoffs

        fewest = tuned.get("min_concepts", self._fewest)
        if "calibration" in tuned:
            return list(cutoffs.best_sets(scores, tuned["calibration"], fewest))
        if "top_k" in tuned:
            ranked = cutoffs.top_columns(scores.values, tuned["top_k"])
            return [cutoffs.cuis_at(scores.concepts, columns) for columns in ranked]
        per_label = tuned.get("per_label", {})
        limits = [per_label.get(cui, tuned["threshold"]) for cui in scores.concepts]
        return list(cutoffs.concepts_above(scores, limits, fewest))

    @property
    def _fewest(self) -> int:
        return 0 if self.min_concepts == "auto" else self.min_concepts


def rule_options(rule: DecisionRule) -> dict[str, Any]:
    """Return the decision options that have an effect."""
    idle = rule.idle_options()
    return {key: getattr(rule, key) for key in DecisionRule.model_fields if key not in idle}


def overridden(
    cls: type[Plugin], recorded: Mapping[str, Any], overrides: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the options that a run recorded, with the overrides.

    A record spells out the default rule, which still gives way to an option of another rule.
    """
    options = {**recorded, **overrides}
    chooses = "decide" not in overrides and not overrides.keys().isdisjoint(_RULE_OPTIONS)
    has_rule = issubclass(cls, DecisionRule)
    if has_rule and chooses and options.get("decide") == cls.model_fields["decide"].default:
        del options["decide"]
    return options


def _uses(rule: str) -> set[str]:
    """A subclass's own rule may use any option."""
    return _USES.get(rule, set(_RULE_OPTIONS))
