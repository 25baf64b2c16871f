"""The check behind a build's column of ill-formed captions, as a reward or a utility."""

from collections.abc import Sequence
from functools import lru_cache

from clefkit.api import Grammar, Reporter
from clefkit_plugins.metrics.former_grammar import former_grammar
from clefkit_plugins.metrics.text import CompareFn, PreparedMetric


class WellFormed(PreparedMetric):
    """0 for an ill-formed caption, such as one that ends in `the`, and otherwise 1.

    This is the unofficial check behind the style table's `ill-formed` column. Its rules are for
    English, and find:

    - A dangling end or an unmatched bracket: "CT showing a".
    - A missing noun or number: "a 4 cm in the liver", "CT of the left.", "B-year-old woman".
    - An impossible sequence or the wrong article: "image of the showing", "an well-defined mass".
    - A repeat: "Chest X-ray of the chest", "CT of the computed tomography".
    - Sides that contradict each other: "the right lobe of the left lung".

    Nonsense in good grammar passes, as do impossible anatomy and most faults of verbs. A system
    that is trained or chosen by this metric passes it by design, so read its captions.
    """

    name = "well_formed"
    revision = 2

    former: bool = False
    """Use the less exact check of earlier releases, as the runs that they stored do."""

    def prepare(self, references: Sequence[str], reporter: Reporter) -> CompareFn:
        check = former_grammar(references) if self.former else Grammar(references).fault
        # Consensus scores a candidate once for each pseudo-reference.
        fault = lru_cache(maxsize=1024)(check)
        return lambda evaluation, _: [float(not fault(text)) for text in evaluation.predicted]
