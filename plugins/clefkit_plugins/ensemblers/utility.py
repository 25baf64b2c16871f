"""Each candidate's expected score under each metric, with the pool as pseudo-references."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from clefkit.api import Context, Evaluation, ImageFile, Metric, caption_metric
from clefkit_plugins.ensemblers.pool import Floats, References, best_by_rouge, subsample
from clefkit_plugins.metrics.concept_f1 import ConceptF1
from clefkit_plugins.metrics.overlap import Rouge1
from clefkit_plugins.metrics.support import Support

SHORTLIST = 20

Shortlist: TypeAlias = int | Literal["auto"] | None
Table: TypeAlias = Callable[[Sequence[str], Sequence[str]], Floats]


class PairScorer:
    """Scores candidates against references under one metric, whose model stays loaded."""

    def __init__(
        self, spec: str, corpus: Sequence[str], names: Mapping[str, str], context: Context
    ) -> None:
        self._metric, self._names = caption_metric(spec, context), names
        self._score = self._metric.checked_judge(corpus, context)
        self.is_rouge = type(self._metric) is Rouge1
        self.matrix = _matrix_form(self._metric, names)
        """Scores all pairs in one matrix product, if the metric can."""

    def pairs(
        self, images: Sequence[ImageFile], candidates: Sequence[str], references: Sequence[str]
    ) -> Floats:
        """Score each candidate against its own reference. An image that is left out scores 0."""
        evaluation = Evaluation(
            ids=[f"{image.id} {number}" for number, image in enumerate(images)],
            predicted=candidates,
            gold=references,
            images=images if self._metric.needs_images else None,
            names=self._names,
        )
        return np.array([value or 0.0 for value in self._score(evaluation)], dtype=np.float64)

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
        if self.matrix and not with_self:
            return self.matrix(candidates, references)
        rows = [[*references, text] if with_self else references for text in candidates]
        repeated = [text for text, row in zip(candidates, rows, strict=True) for _ in row]
        columns = [reference for row in rows for reference in row]
        return self.pairs([image] * len(columns), repeated, columns).reshape(len(candidates), -1)


def _matrix_form(metric: Metric, names: Mapping[str, str]) -> Table | None:
    # Only these classes themselves: a subclass may score in another way.
    if type(metric) is Rouge1 or type(metric) is Support:
        return metric.table
    return partial(metric.table, names=names) if type(metric) is ConceptF1 else None


class ScoredCandidates(NamedTuple):
    captions: Sequence[str]
    terms: Floats
    """What each caption is ranked by, such as each metric's expected score: (captions, terms)."""


class Utility:
    """The utility's metrics, which may need the training captions (`corpus`) or concept `names`."""

    def __init__(
        self,
        specs: Collection[str],
        corpus: Sequence[str],
        names: Mapping[str, str],
        context: Context,
        shortlist: Shortlist = SHORTLIST,
    ) -> None:
        self.scorers = {spec: PairScorer(spec, corpus, names, context) for spec in specs}
        scorers = self.scorers.values()
        if shortlist == "auto":
            shortlist = None if all(scorer.matrix for scorer in scorers) else SHORTLIST
        self._shortlist = None if all(scorer.is_rouge for scorer in scorers) else shortlist

    def score(
        self, image: ImageFile, candidates: Sequence[str], references: References
    ) -> ScoredCandidates:
        sample = subsample(references, self._shortlist) if self._shortlist else references
        if self._shortlist and len(candidates) > self._shortlist:
            candidates = best_by_rouge(candidates, references, self._shortlist)
        expected = []
        for scorer in self.scorers.values():
            used = references if scorer.is_rouge else sample
            is_sampled = used is not references
            table = scorer.table(image, candidates, list(used), with_self=is_sampled)
            if is_sampled:
                expected.append(_estimate(candidates, references, sample, table))
            else:
                expected.append(table @ np.array(list(used.values())))
        return ScoredCandidates(candidates, np.column_stack(expected))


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
