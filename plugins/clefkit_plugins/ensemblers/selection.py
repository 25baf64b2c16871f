"""Chooses members, weights and decision rule by cross-validation within the tune split."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from clefkit.api import (
    Citation,
    ClefkitError,
    Concepts,
    ConceptScores,
    Context,
    DecisionRule,
    TrainingData,
    cite,
    clear_winner,
    f1_from_counts,
)
from clefkit_plugins.ensemblers.mean import (
    Members,
    Mix,
    Moments,
    WeightedMean,
    blend,
    common_columns,
    compute_moments,
    normalised,
)

_FOLDS = 5

# The first candidate of each list is the default. The lists are short to avoid overfitting tune.
_RULES = ("expected-f1", "threshold", "per-label", "top-k")
_MIXES: Mapping[str, Callable[[Moments], Mix]] = {
    "learned weights": Moments.best_weights,
    "equal weights": lambda moments: normalised([1] * moments.members),
    "the best team": lambda moments: moments.greedy_subset(moments.members),
    "the best member": lambda moments: moments.greedy_subset(limit=1),
}


class Select(WeightedMean):
    """Searches members, weights and decision rule, cross-validated on the tune split.

    It compares candidates by their held-out F1 over five folds. First it chooses the mix, under
    `expected-f1`: learned weights as in `mean`, equal weights, the best member alone, or "the best
    team", to which members are added at equal weight while the correlation with the labels rises.
    Then it chooses the rule for that mix, unless `decide` names one. Learned weights and
    `expected-f1` are kept unless another candidate wins by more than the standard error of the
    paired difference.

    `run show` names the choice, and the manifest has each candidate's F1 under `cross_validated`.
    The members stopped early on the same images, so those figures are a little optimistic.
    """

    name = "select"

    decide: Literal["auto", "threshold", "per-label", "top-k", "expected-f1"] = "auto"  # type: ignore[assignment]
    """`auto` takes the best of `threshold`, `per-label`, `top-k` and `expected-f1`."""

    def citations(self) -> list[Citation]:
        # Whatever the rule, the mixes are compared by their expected F1.
        return super().citations() + cite("ye2012fmeasure")

    def fit(self, data: TrainingData, members: Members, folder: Path, context: Context) -> None:
        gold = [example.concepts for example in data.tune]
        if len(gold) < _FOLDS:
            raise ClefkitError(
                f"select needs {_FOLDS} tune images or more, and has {len(gold)}. "
                "Raise split.tune, or use the ensembler mean."
            )
        concepts = common_columns(members, data.concepts)
        parts = [compute_moments(members, gold, concepts, rows) for rows in _folds(len(gold))]
        # A fixed rule, because the option `decide` must not affect the fit.
        rule = DecisionRule(decide="expected-f1")
        f1 = {name: np.empty(len(gold)) for name in _MIXES}
        with context.progress("select: trying mixes", _FOLDS * len(_MIXES)) as advance:
            for fold, held_out in enumerate(_folds(len(gold))):
                moments = Moments.pooled(parts[:fold] + parts[fold + 1 :])
                for name, mix in _MIXES.items():
                    scores = blend(members, mix(moments), concepts)
                    f1[name][held_out] = _held_out_f1(rule, scores, gold, held_out)
                    advance(1)
        chosen = clear_winner(f1)
        weights = _MIXES[chosen](Moments.pooled(parts))
        summary = self._save_weights(weights, data, members, folder, context)
        context.record(chosen=chosen, cross_validated=_means(f1))
        tried = ", ".join(f"{name} {mean:.4f}" for name, mean in _means(f1).items())
        context.note(f"select: cross-validated F1 on tune: {tried}")
        context.note(f"select: chose {chosen}: {summary}")

    def tune(self, scores: ConceptScores, gold: Sequence[Concepts]) -> Mapping[str, Any]:
        if self.decide != "auto":
            return super().tune(scores, gold)
        f1 = {name: np.empty(len(gold)) for name in _RULES}
        for held_out in _folds(len(gold)):
            for name in _RULES:
                f1[name][held_out] = _held_out_f1(self._with_rule(name), scores, gold, held_out)
        chosen = clear_winner(f1)
        tuned = self._with_rule(chosen).tune(scores, gold)
        return {"decide": chosen, **tuned, "cross_validated": _means(f1)}

    def assign(self, scores: ConceptScores, tuned: Mapping[str, Any]) -> Iterable[Concepts]:
        if self.decide != "auto":
            return super().assign(scores, tuned)
        return self._with_rule(tuned["decide"]).assign(scores, tuned)

    def _with_rule(self, rule: str) -> DecisionRule:
        return self.model_copy(update={"decide": rule})


def _folds(images: int) -> list[range]:
    # Interleaved, because neighbouring IDs often come from the same article or modality.
    return [range(first, images, _FOLDS) for first in range(_FOLDS)]


def _held_out_f1(
    rule: DecisionRule, scores: ConceptScores, gold: Sequence[Concepts], held_out: range
) -> NDArray[np.float64]:
    """Tune the rule on the other rows, and return its F1 on each held-out image."""

    def part(rows: Sequence[int]) -> ConceptScores:
        return ConceptScores(concepts=scores.concepts, values=scores.values[list(rows)])

    rest = [row for row in range(len(gold)) if row not in held_out]
    labels = rule.assign(part(held_out), rule.tune(part(rest), [gold[row] for row in rest]))
    counts = [
        (len(set(label).intersection(gold[row])), len(label), len(gold[row]))
        for label, row in zip(labels, held_out, strict=True)
    ]
    return f1_from_counts(*np.transpose(counts))


def _means(f1: Mapping[str, NDArray[np.float64]]) -> dict[str, float]:
    return {name: round(float(values.mean()), 4) for name, values in f1.items()}
