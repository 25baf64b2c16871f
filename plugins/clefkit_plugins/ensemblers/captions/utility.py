"""What each metric expects of each candidate, if the votes stand for the reference."""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from clefkit.api import ClefkitError, Context, Evaluation, ImageFile, UsageError
from clefkit_plugins.ensemblers.captions.pool import Floats, Votes, best_by_rouge, thinned
from clefkit_plugins.metrics.rouge import Rouge1

SHORTLIST = 20


class Judge:
    """One metric, with its model loaded."""

    def __init__(self, spec: str, corpus: Sequence[str], context: Context) -> None:
        self._metric = context.metric(spec)
        if self._metric.task != "captions":
            raise UsageError(f"The metric '{self._metric.name}' does not score captions.")
        self._judge = self._metric.judge(corpus, context)
        # Not a subclass, which may score in another way.
        self._rouge = self._metric if type(self._metric) is Rouge1 else None
        self.is_quick = self._rouge is not None

    def table(
        self,
        image: ImageFile,
        captions: Sequence[str],
        references: Sequence[str],
        *,
        and_itself: bool = False,
    ) -> Floats:
        """Score all pairs in one call, within which a model encodes each text once.

        `and_itself` adds a last column, of each caption against itself.
        """
        if self._rouge is not None and not and_itself:
            return self._rouge.table(captions, references)
        pairs = [(one, other) for one in captions for other in [*references, *[one] * and_itself]]
        count = len(pairs)
        evaluation = Evaluation(
            ids=[f"{image.id} {number}" for number in range(count)],
            predicted=[caption for caption, _ in pairs],
            gold=[reference for _, reference in pairs],
            images=[image] * count if self._metric.needs_images else None,
        )
        values = np.array([value or 0.0 for value in self._judge(evaluation)], dtype=np.float64)
        if len(values) != count or not np.isfinite(values).all():
            raise ClefkitError(
                f"The metric '{self._metric.name}' did not give a number for every pair of "
                f"captions of {image.id}. This is a fault in the plugin."
            )
        return values.reshape(len(captions), -1)


def fetch_metrics(specs: Iterable[str], context: Context) -> None:
    """Check the metrics and download their models."""
    for spec in specs:
        Judge(spec, ["One caption.", "Another."], context)


class Appraisal(NamedTuple):
    captions: Sequence[str]
    expected: Floats
    """Captions by the metrics of the utility."""
    actual: dict[str, Floats]
    """Each metric's values against the true reference, if that was given."""


class Utility:
    """The metrics of a mix. `corpus` holds the training captions, for statistics such as idf."""

    def __init__(
        self,
        specs: Collection[str],
        corpus: Sequence[str],
        context: Context,
        shortlist: int | None = SHORTLIST,
    ) -> None:
        self._judges = {spec: Judge(spec, corpus, context) for spec in specs}
        is_quick = all(judge.is_quick for judge in self._judges.values())
        self._shortlist = None if is_quick else shortlist

    def appraise(
        self, image: ImageFile, captions: Sequence[str], votes: Votes, gold: str | None = None
    ) -> Appraisal:
        few = votes
        if self._shortlist:
            few = thinned(votes, self._shortlist)
            if len(captions) > self._shortlist:
                captions = best_by_rouge(captions, votes, self._shortlist)
        expected, actual = [], {}
        for spec, judge in self._judges.items():
            voters = votes if judge.is_quick else few
            is_thinned = voters is not votes
            references = [*voters, *([] if gold is None else [gold])]
            table = judge.table(image, captions, references, and_itself=is_thinned)
            against = table[:, : len(voters)]
            if is_thinned:
                expected.append(_estimate(captions, votes, few, against, itself=table[:, -1]))
            else:
                expected.append(against @ np.array(list(votes.values())))
            if gold is not None:
                actual[spec] = table[:, len(voters)].copy()
        return Appraisal(captions, np.column_stack(expected), actual)


def _estimate(
    captions: Sequence[str], votes: Votes, few: Votes, against: Floats, *, itself: Floats
) -> Floats:
    """Estimate the mean over all votes from a few, with a caption's own at its true share.

    A caption matches itself perfectly, so it would otherwise gain much by being among the few.
    """
    shares = np.array([[share * (one != own) for one, share in few.items()] for own in captions])
    drawn = shares.sum(axis=1)
    others = np.divide((against * shares).sum(axis=1), drawn, out=itself.copy(), where=drawn > 0)
    own_shares = np.array([votes.get(caption, 0.0) for caption in captions])
    estimates: Floats = own_shares * itself + (1 - own_shares) * others
    return estimates


def winner(scores: Floats) -> int:
    """Return the first of the best. Rounding in the sums must not break a tie."""
    return int(np.argmax(scores >= scores.max() - 1e-9))
