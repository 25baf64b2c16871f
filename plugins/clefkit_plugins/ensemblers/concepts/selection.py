"""Chooses members, weights and decision rule by cross-validation within the tune split."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from clefkit.api import (
    ClefkitError,
    Concepts,
    ConceptScores,
    Context,
    DecisionRule,
    TrainingData,
    f1_from_counts,
)
from clefkit_plugins.ensemblers.concepts.blend import (
    Agreement,
    Members,
    Shares,
    blend,
    common_columns,
    measure_agreement,
    normalised,
)
from clefkit_plugins.ensemblers.concepts.mean import WeightedMean

_FOLDS = 5

# The first of each list is the one to beat. So few candidates cannot fit the tune split's noise.
_RULES = ("expected-f1", "threshold", "per-label", "top-k")
_MIXES: Mapping[str, Callable[[Agreement], Shares]] = {
    "learned weights": Agreement.best_weights,
    "equal weights": lambda seen: normalised([1] * seen.members),
    "the best team": lambda seen: seen.best_team(most=seen.members),
    "the best member": lambda seen: seen.best_team(most=1),
}


class Select(WeightedMean):
    """Searches members, weights and decision rule, cross-validated on the tune split."""

    name = "select"

    decide: Literal["auto", "threshold", "per-label", "top-k", "expected-f1"] = "auto"  # type: ignore[assignment]
    """`auto` takes the best of `threshold`, `per-label`, `top-k` and `expected-f1`."""

    def fit(self, data: TrainingData, members: Members, folder: Path, context: Context) -> None:
        gold = [example.concepts for example in data.tune]
        if len(gold) < _FOLDS:
            raise ClefkitError(
                f"select needs {_FOLDS} tune images or more, and has {len(gold)}. "
                "Raise split.tune, or use the ensembler mean."
            )
        concepts = common_columns(members, data.concepts)
        parts = [measure_agreement(members, gold, concepts, rows) for rows in _folds(len(gold))]
        # Not this plugin's own rule: changing that must not change the fit.
        rule = DecisionRule(decide="expected-f1")
        f1 = {name: np.empty(len(gold)) for name in _MIXES}
        with context.progress("select: trying mixes", _FOLDS * len(_MIXES)) as advance:
            for at, held in enumerate(_folds(len(gold))):
                seen = Agreement.joined(parts[:at] + parts[at + 1 :])
                for name, mix in _MIXES.items():
                    scores = blend(members, mix(seen), concepts)
                    f1[name][held] = _held_out_f1(rule, scores, gold, held)
                    advance(1)
        chosen = clear_winner(f1)
        words = self.keep(_MIXES[chosen](Agreement.joined(parts)), data, members, folder, context)
        context.record(chosen=chosen, cross_validated=_means(f1))
        tried = ", ".join(f"{name} {mean:.4f}" for name, mean in _means(f1).items())
        context.note(f"select: cross-validated F1 on tune: {tried}")
        context.note(f"select: chose {chosen}: {words}")

    def tune(self, scores: ConceptScores, gold: Sequence[Concepts]) -> Mapping[str, Any]:
        if self.decide != "auto":
            return super().tune(scores, gold)
        f1 = {name: np.empty(len(gold)) for name in _RULES}
        for held in _folds(len(gold)):
            for name in _RULES:
                f1[name][held] = _held_out_f1(self._under(name), scores, gold, held)
        chosen = clear_winner(f1)
        tuned = self._under(chosen).tune(scores, gold)
        return {"decide": chosen, **tuned, "cross_validated": _means(f1)}

    def assign(self, scores: ConceptScores, tuned: Mapping[str, Any]) -> Iterable[Concepts]:
        if self.decide != "auto":
            return super().assign(scores, tuned)
        return self._under(tuned["decide"]).assign(scores, tuned)

    def _under(self, rule: str) -> DecisionRule:
        return self.model_copy(update={"decide": rule})


def clear_winner(f1: Mapping[str, NDArray[np.float64]]) -> str:
    """Return the first candidate, unless another beats it by more than a paired standard error."""
    usual = next(iter(f1.values()))

    def sure_gain(name: str) -> float:
        gains = f1[name] - usual
        return float(gains.mean() - gains.std(ddof=1) / np.sqrt(len(gains)))

    return max(f1, key=sure_gain)


def _folds(images: int) -> list[range]:
    # Dealt out in turn, since neighbouring IDs often come from one article or modality.
    return [range(first, images, _FOLDS) for first in range(_FOLDS)]


def _held_out_f1(
    rule: DecisionRule, scores: ConceptScores, gold: Sequence[Concepts], held: range
) -> NDArray[np.float64]:
    """Tune the rule on the other images, and return its F1 on each of these."""

    def part(rows: Sequence[int]) -> ConceptScores:
        return ConceptScores(concepts=scores.concepts, values=scores.values[list(rows)])

    rest = [row for row in range(len(gold)) if row not in held]
    labels = rule.assign(part(held), rule.tune(part(rest), [gold[row] for row in rest]))
    counts = [
        (len(set(label).intersection(gold[row])), len(label), len(gold[row]))
        for label, row in zip(labels, held, strict=True)
    ]
    return f1_from_counts(*np.transpose(counts))


def _means(f1: Mapping[str, NDArray[np.float64]]) -> dict[str, float]:
    return {name: round(float(values.mean()), 4) for name, values in f1.items()}
