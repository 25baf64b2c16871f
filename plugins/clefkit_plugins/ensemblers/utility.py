"""Each candidate's expected score under each metric, with the pool as pseudo-references."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from clefkit.api import Context, Evaluation, ImageFile, caption_metric
from clefkit_plugins.ensemblers.pool import Floats, References, best_by_rouge, subsample
from clefkit_plugins.metrics.overlap import Rouge1

SHORTLIST = 20


class PairScorer:
    """Scores candidates against references under one metric, whose model stays loaded."""

    def __init__(
        self, spec: str, corpus: Sequence[str], names: Mapping[str, str], context: Context
    ) -> None:
        self._metric, self._names = caption_metric(spec, context), names
        self._score = self._metric.checked_judge(corpus, context)
        # Only ROUGE-1 itself has the fast matrix form: a subclass may score in another way.
        self.rouge = self._metric if type(self._metric) is Rouge1 else None

    def table(
        self,
        image: ImageFile,
        candidates: Sequence[str],
        references: Sequence[str],
        *,
        with_self: bool = False,
    ) -> Floats:
        """Score all pairs in one call to the metric, so that its model encodes each text once.

        `with_self` adds a last column: each candidate's score against itself.
        """
        if self.rouge is not None and not with_self:
            return self.rouge.table(candidates, references)
        pairs = [
            (candidate, reference)
            for candidate in candidates
            for reference in ([*references, candidate] if with_self else references)
        ]
        evaluation = Evaluation(
            ids=[f"{image.id} {number}" for number in range(len(pairs))],
            predicted=[candidate for candidate, _ in pairs],
            gold=[reference for _, reference in pairs],
            images=[image] * len(pairs) if self._metric.needs_images else None,
            names=self._names,
        )
        values = np.array([value or 0.0 for value in self._score(evaluation)], dtype=np.float64)
        return values.reshape(len(candidates), -1)


class ScoredCandidates(NamedTuple):
    captions: Sequence[str]
    expected: Floats
    """The expected scores. Shape: (captions, metrics)."""
    actual: dict[str, Floats]
    """Each metric's scores against the gold caption, if one was given."""


class Utility:
    """The utility's metrics, which may need the training captions (`corpus`) or concept `names`."""

    def __init__(
        self,
        specs: Collection[str],
        corpus: Sequence[str],
        names: Mapping[str, str],
        context: Context,
        shortlist: int | None = SHORTLIST,
    ) -> None:
        self._scorers = {spec: PairScorer(spec, corpus, names, context) for spec in specs}
        only_rouge = all(scorer.rouge for scorer in self._scorers.values())
        self._shortlist = None if only_rouge else shortlist

    def score(
        self,
        image: ImageFile,
        candidates: Sequence[str],
        references: References,
        gold: str | None = None,
    ) -> ScoredCandidates:
        sample = subsample(references, self._shortlist) if self._shortlist else references
        if self._shortlist and len(candidates) > self._shortlist:
            candidates = best_by_rouge(candidates, references, self._shortlist)
        expected, actual = [], {}
        for spec, scorer in self._scorers.items():
            used = references if scorer.rouge else sample
            is_sampled = used is not references
            columns = [*used] if gold is None else [*used, gold]
            table = scorer.table(image, candidates, columns, with_self=is_sampled)
            if is_sampled:
                expected.append(_estimate(candidates, references, sample, table))
            else:
                expected.append(table[:, : len(used)] @ np.array(list(used.values())))
            if gold is not None:
                actual[spec] = table[:, len(used)].copy()
        return ScoredCandidates(candidates, np.column_stack(expected), actual)


def _estimate(
    candidates: Sequence[str], references: References, sample: References, table: Floats
) -> Floats:
    """Estimate the expected score over all `references` from the `table` against a `sample`.

    A candidate matches itself perfectly, so being in the sample would give it a large advantage.
    Its self-score, the last column, therefore always counts at its probability in `references`.
    """
    scores, self_scores = table[:, : len(sample)], table[:, -1]
    weights = np.array([[0.0 if ref == c else p for ref, p in sample.items()] for c in candidates])
    mass = weights.sum(axis=1)
    others = np.divide((scores * weights).sum(axis=1), mass, out=self_scores.copy(), where=mass > 0)
    self_weights = np.array([references.get(candidate, 0.0) for candidate in candidates])
    estimates: Floats = self_weights * self_scores + (1 - self_weights) * others
    return estimates


def first_argmax(scores: Floats) -> int:
    """Return the index of the first best score. Rounding errors do not break a tie."""
    return int(np.argmax(scores >= scores.max() - 1e-9))
