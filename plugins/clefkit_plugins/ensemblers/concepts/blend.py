"""Members' scores on common columns, their weighted mean, and the weights that fit best."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from clefkit.api import Concepts, ConceptScores, Predictions

Shares: TypeAlias = NDArray[np.float64]
Members: TypeAlias = Sequence[Predictions[Concepts]]

_ROWS_AT_ONCE = 64
_RIDGE = 0.01


def common_columns(members: Members, known: Concepts) -> Concepts:
    """Return the data set's concepts, and any others that a member scores or predicts."""
    found = set(known)
    for member in members:
        found.update(*([member.scores.concepts] if member.scores else member.labels))
    return tuple(sorted(found))


def blend(members: Members, weights: Shares, concepts: Concepts) -> ConceptScores:
    """Return the weighted mean. The weights sum to 1."""
    rows = len(members[0].labels)
    values = np.zeros((rows, len(concepts)), dtype=np.float32)
    for member, weight in zip(members, weights.astype(np.float32), strict=True):
        if weight:
            read = _Reader(member.scores or member.labels, concepts)
            for block in _blocks(range(rows)):
                values[block] += weight * read[block]
    # Rounding can carry a mean of ones past 1.
    return ConceptScores(concepts=concepts, values=values.clip(max=1, out=values))


@dataclass(frozen=True)
class Agreement:
    """How the members' scores and the gold labels vary together, over images and concepts.

    That is all that least squares needs, so the members are read once however much is tried.
    """

    products: NDArray[np.float64]
    """Sums of the pairwise products of: each member's score, the gold label, and 1."""

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        return cls(np.sum([part.products for part in parts], axis=0))

    @property
    def members(self) -> int:
        return len(self.products) - 2

    def best_weights(self) -> Shares:
        """Return the weights whose mean correlates best with the gold labels.

        Correlation ignores a common scale and offset, which the decision rule adapts to anyway.
        """
        from scipy.optimize import nnls

        among, with_gold = self._covariances()
        # A little ridge shares the weight among members that are alike. It is relative to each
        # member's variance, and the floor serves one whose scores are constant.
        root = np.linalg.cholesky(among + np.diag(_RIDGE * np.diag(among) + 1e-12))
        weights = nnls(root.T, np.linalg.solve(root, with_gold))[0]
        return normalised(weights if weights.any() else np.ones(len(weights)))

    def best_team(self, most: int) -> Shares:
        """Add members at equal weight, the most helpful first, for as long as one helps."""
        among, with_gold = self._covariances()
        team, best = np.zeros(len(among)), -np.inf
        for _ in range(most):
            teams = team + np.eye(len(among))[team == 0]
            spreads = np.sqrt(((teams @ among) * teams).sum(axis=1).clip(min=1e-12))
            fits = teams @ with_gold / spreads
            if fits.max() <= best:
                break
            team, best = teams[fits.argmax()], fits.max()
        return normalised(team)

    def _covariances(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        moments = self.products / self.products[-1, -1]
        covariances = moments - np.outer(moments[-1], moments[-1])
        return covariances[:-2, :-2], covariances[:-2, -2]


def measure_agreement(
    members: Members, gold: Sequence[Concepts], concepts: Concepts, rows: range
) -> Agreement:
    readers = [_Reader(member.scores or member.labels, concepts) for member in members]
    readers.append(_Reader(gold, concepts))
    products = np.zeros((len(readers) + 1, len(readers) + 1))
    for block in _blocks(rows):
        stack = np.ones((len(products), len(gold[block]) * len(concepts)))
        for at, read in enumerate(readers):
            stack[at] = read[block].ravel()
        products += stack @ stack.T
    return Agreement(products)


def normalised(weights: Sequence[float] | Shares) -> Shares:
    return np.asarray(weights, dtype=np.float64) / float(np.sum(weights))


class _Reader:
    """Rows on the common columns. A concept that a member lacks scores 0, and a bare label 1."""

    def __init__(self, source: ConceptScores | Sequence[Concepts], concepts: Concepts) -> None:
        self._source = source
        self._concepts = concepts
        self._column_of = {cui: column for column, cui in enumerate(concepts)}
        own = source.concepts if isinstance(source, ConceptScores) else ()
        self._places = np.array([self._column_of[cui] for cui in own], dtype=int)

    def __getitem__(self, block: slice) -> NDArray[np.float32]:
        source = self._source
        if isinstance(source, ConceptScores):
            scores = source.values[block]
            if source.concepts == self._concepts:
                return scores
            values = np.zeros((len(scores), len(self._concepts)), dtype=np.float32)
            values[:, self._places] = scores
            return values
        values = np.zeros((len(source[block]), len(self._concepts)), dtype=np.float32)
        for row, label in zip(values, source[block], strict=True):
            row[[self._column_of[cui] for cui in label if cui in self._column_of]] = 1
        return values


def _blocks(rows: range) -> Iterator[slice]:
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        some = rows[start : start + _ROWS_AT_ONCE]
        yield slice(some.start, some.stop, some.step)
