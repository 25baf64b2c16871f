"""The check behind a build's column of ill-formed captions, as a reward or a utility."""

from collections.abc import Sequence
from functools import lru_cache

from clefkit.api import Grammar, Reporter
from clefkit_plugins.metrics.former_grammar import former_grammar
from clefkit_plugins.metrics.text import CompareFn, PreparedMetric


class WellFormed(PreparedMetric):
    """0 for an ill-formed caption, such as one that ends in `the`, and otherwise 1."""

    name = "well_formed"
    revision = 2

    former: bool = False
    """Use the less exact check of earlier releases, as the runs that they stored do."""

    def prepare(self, references: Sequence[str], reporter: Reporter) -> CompareFn:
        check = former_grammar(references) if self.former else Grammar(references).fault
        # Consensus scores a candidate once for each pseudo-reference.
        fault = lru_cache(maxsize=1024)(check)
        return lambda evaluation, _: [float(not fault(text)) for text in evaluation.predicted]
