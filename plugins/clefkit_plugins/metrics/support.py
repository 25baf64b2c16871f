"""How far a reference bears out a caption's claims, with no model: a cheap term for entailment."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from clefkit.api import Evaluation, Reporter, caption_terms
from clefkit_plugins.metrics.text import CaptionMetric, shared_counts

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

# Each term that the reference lacks multiplies an NLI model's mean entailment by about this.
_PER_UNSUPPORTED_TERM = 0.6
_ENOUGH_TERMS = 3


def informativeness(caption: str, reference: str) -> float:
    """Return how much of the reference a caption tells: 0 for `An image.`, and 1 from three terms.

    Only terms that both have count, so padding a caption gains nothing.
    """
    told, true = caption_terms(caption), caption_terms(reference)
    return min(1.0, len(told & true) / min(_ENOUGH_TERMS, len(true) or 1))


class Support(CaptionMetric):
    """1 if the reference has all of a caption's clinical terms; less for each one that it lacks."""

    name = "support"

    def compare(self, evaluation: Evaluation[str], reporter: Reporter) -> Iterator[float]:
        for caption, reference in zip(evaluation.predicted, evaluation.gold, strict=True):
            unsupported = len(caption_terms(caption) - caption_terms(reference))
            yield _PER_UNSUPPORTED_TERM**unsupported * informativeness(caption, reference)

    def table(self, captions: Sequence[str], references: Sequence[str]) -> "NDArray[np.float64]":
        """Return the score of every pair (captions x references), by one matrix product."""
        terms = ([caption_terms(text) for text in texts] for texts in (captions, references))
        shared, told, true = shared_counts(*terms)
        informative = (shared / true.clip(1, _ENOUGH_TERMS)).clip(max=1)
        return _PER_UNSUPPORTED_TERM ** (told - shared) * informative
