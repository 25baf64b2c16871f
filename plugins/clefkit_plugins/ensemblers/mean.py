"""The weighted mean of the members' scores, and the fit of its weights."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from clefkit.api import Concepts, ConceptScores, Context, Predictions, ScoreEnsembler, TrainingData
from clefkit_plugins.ensemblers.weighting import Weighting, check_weight_count

_MODEL = "weights.json"

Mix: TypeAlias = NDArray[np.float64]
"""A weight for each member. The weights sum to 1."""
Members: TypeAlias = Sequence[Predictions[Concepts]]

_BLOCK_ROWS = 64
_RIDGE = 0.01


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
    """Averages the members' scores with weights learned on tune, then applies a decision rule.

    Learned weights are the non-negative ones whose weighted mean correlates best with the tune
    labels. Stated weights follow the members' order, and count every seed and fold.

    Scores are aligned by CUI, and a concept that a member lacks scores 0. A member without scores,
    such as a run that ends in a vote, scores 1 for its labels. Every member needs predictions for
    tune, unless you state both the weights and a `threshold` or `top_k`.
    """

    name = "mean"

    weighting: Weighting = "learned"
    """The members' weights: `learned` on the tune split, `equal`, or one each, such as 2,1,1."""

    def check_members(self, count: int) -> None:
        check_weight_count(self.name, self.weighting, count)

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
        unused = [
            member.name for member, weight in zip(members, weights, strict=True) if not weight
        ]
        without = f"; no weight for {', '.join(unused)}" if unused else ""
        context.note(f"{self.name}: {summary}{without}")


def common_columns(members: Members, known: Concepts) -> Concepts:
    """Return the data set's concepts, and any others that a member scores or predicts."""
    found = set(known)
    for member in members:
        found.update(*([member.scores.concepts] if member.scores else member.labels))
    return tuple(sorted(found))


def blend(members: Members, weights: Mix, concepts: Concepts) -> ConceptScores:
    """Return the weighted mean of the members' scores."""
    rows = len(members[0].labels)
    values = np.zeros((rows, len(concepts)), dtype=np.float32)
    for member, weight in zip(members, weights.astype(np.float32), strict=True):
        if weight:
            aligned = _AlignedScores(member.scores or member.labels, concepts)
            for block in _blocks(range(rows)):
                values[block] += weight * aligned[block]
    # Rounding can carry a mean of ones past 1.
    return ConceptScores(concepts=concepts, values=values.clip(max=1, out=values))


@dataclass(frozen=True)
class Moments:
    """The second moments of the members' scores and the gold labels, over images and concepts.

    Least squares needs nothing else, so the scores are read once however many mixes are tried.
    """

    products: NDArray[np.float64]
    """The Gram matrix of these vectors: each member's scores, the gold labels, and all ones."""

    @classmethod
    def pooled(cls, parts: Sequence[Self]) -> Self:
        return cls(np.sum([part.products for part in parts], axis=0))

    @property
    def members(self) -> int:
        return len(self.products) - 2

    def best_weights(self) -> Mix:
        """Return the non-negative weights whose mean correlates best with the gold labels.

        Correlation ignores a common scale and offset, which the decision rule adapts to anyway.
        """
        from scipy.optimize import nnls

        covariance, with_gold = self._covariances()
        # A small ridge penalty spreads the weight over similar members. It is relative to each
        # member's variance; the 1e-12 covers a member whose scores are constant.
        root = np.linalg.cholesky(covariance + np.diag(_RIDGE * np.diag(covariance) + 1e-12))
        weights = nnls(root.T, np.linalg.solve(root, with_gold))[0]
        return normalised(weights if weights.any() else np.ones(len(weights)))

    def greedy_subset(self, limit: int) -> Mix:
        """Return equal weights on members that are added greedily while the correlation rises."""
        covariance, with_gold = self._covariances()
        chosen, best = np.zeros(len(covariance)), -np.inf
        for _ in range(limit):
            candidates = chosen + np.eye(len(covariance))[chosen == 0]
            stds = np.sqrt(((candidates @ covariance) * candidates).sum(axis=1).clip(min=1e-12))
            correlations = candidates @ with_gold / stds
            if correlations.max() <= best:
                break
            chosen, best = candidates[correlations.argmax()], correlations.max()
        return normalised(chosen)

    def _covariances(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Return the members' covariance matrix, and each member's covariance with the labels."""
        moments = self.products / self.products[-1, -1]
        covariances = moments - np.outer(moments[-1], moments[-1])
        return covariances[:-2, :-2], covariances[:-2, -2]


def compute_moments(
    members: Members, gold: Sequence[Concepts], concepts: Concepts, rows: range
) -> Moments:
    vectors = [_AlignedScores(member.scores or member.labels, concepts) for member in members]
    vectors.append(_AlignedScores(gold, concepts))
    products = np.zeros((len(vectors) + 1, len(vectors) + 1))
    for block in _blocks(rows):
        stack = np.ones((len(products), len(gold[block]) * len(concepts)))
        for row, vector in enumerate(vectors):
            stack[row] = vector[block].ravel()
        products += stack @ stack.T
    return Moments(products)


def normalised(weights: Sequence[float] | Mix) -> Mix:
    return np.asarray(weights, dtype=np.float64) / float(np.sum(weights))


class _AlignedScores:
    """Scores or labels on the given columns. A missing concept scores 0, and a label scores 1."""

    def __init__(self, source: ConceptScores | Sequence[Concepts], concepts: Concepts) -> None:
        self._source = source
        self._concepts = concepts
        self._column_of = {cui: column for column, cui in enumerate(concepts)}
        own = source.concepts if isinstance(source, ConceptScores) else ()
        self._columns = np.array([self._column_of[cui] for cui in own], dtype=int)

    def __getitem__(self, block: slice) -> NDArray[np.float32]:
        source = self._source
        if isinstance(source, ConceptScores):
            scores = source.values[block]
            if source.concepts == self._concepts:
                return scores
            values = np.zeros((len(scores), len(self._concepts)), dtype=np.float32)
            values[:, self._columns] = scores
            return values
        values = np.zeros((len(source[block]), len(self._concepts)), dtype=np.float32)
        for row, label in zip(values, source[block], strict=True):
            row[[self._column_of[cui] for cui in label if cui in self._column_of]] = 1
        return values


def _blocks(rows: range) -> Iterator[slice]:
    for start in range(0, len(rows), _BLOCK_ROWS):
        block = rows[start : start + _BLOCK_ROWS]
        yield slice(block.start, block.stop, block.step)
