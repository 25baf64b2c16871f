"""The check behind a build's column of ill-formed captions, as a reward or a utility."""

from collections.abc import Sequence
from functools import lru_cache

from clefkit.api import Grammar, Reporter
from clefkit_plugins.metrics.text import CompareFn, PreparedMetric


class WellFormed(PreparedMetric):
    """0 for an ill-formed caption, such as one that ends in `the`, and otherwise 1."""

    name = "well_formed"

    def prepare(self, references: Sequence[str], reporter: Reporter) -> CompareFn:
        # Consensus scores a candidate once for each pseudo-reference.
        fault = lru_cache(maxsize=1024)(Grammar(references).fault)
        return lambda evaluation, _: [float(fault(text) is None) for text in evaluation.predicted]
