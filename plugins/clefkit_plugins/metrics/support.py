"""Whether a reference bears out a caption's claims, with a discount for claiming little."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from clefkit.api import Evaluation, Reporter, caption_terms
from clefkit_plugins.metrics.text import CaptionMetric, PreparedMetric, shared_counts

if TYPE_CHECKING:
    from clefkit_plugins.metrics.text import Floats

# Each term that the reference lacks multiplies an NLI model's mean entailment by about this.
_PER_UNSUPPORTED_TERM = 0.6
_ENOUGH_TERMS = 4

Claim: TypeAlias = tuple[str, bool]
"""A word stem, and whether it is negated."""

POINTER = ("<pointer>", False)
# No clinical terms, but a reference must bear them out too. Else a model pads captions with them.
_OTHER_CLAIMS = {
    POINTER: re.compile(r"\b(?:arrow|asterisk)", re.IGNORECASE),
    ("<patient>", False): re.compile(r"\b(?:patient|case)", re.IGNORECASE),
}


_SYNONYMS = {
    "CT": r"comput(?:ed|eri[sz]ed)[ -]tomogra\w+",
    "MRI": r"magnetic[ -]resonance|MR",
    "radiograph": r"x[ -]?rays?|radiogra\w+",
    "ultrasound": r"(?:ultra)?sonogra\w+|(?-i:USG?)",
    "angiogram": r"angiogra\w+",
    "echocardiogram": r"echocardiogra\w+",
    "abdomen": r"abdominal",
    "chest": r"thorax",
}
_SYNONYM = re.compile(
    "|".join(rf"\b(?P<{word}>{others})\b" for word, others in _SYNONYMS.items()), re.IGNORECASE
)


def without_synonyms(caption: str) -> str:
    """Give each modality one name, so that `computed tomography (CT)` tells no more than `CT`."""
    return _SYNONYM.sub(lambda found: str(found.lastgroup), caption)


@lru_cache(maxsize=16_384)
def terms(caption: str) -> frozenset[Claim]:
    """Return a caption's clinical terms, with one for all the names of a modality."""
    return caption_terms(without_synonyms(caption))


@lru_cache(maxsize=16_384)
def claims(caption: str) -> frozenset[Claim]:
    """Return a caption's clinical terms, and whether it speaks of a pointer or a patient."""
    others = (claim for claim, words in _OTHER_CLAIMS.items() if words.search(caption))
    return terms(caption).union(others)


def informativeness(caption: str, reference: str) -> float:
    """Return how much of the reference a caption tells: 0 for `An image.`, and 1 from four terms.

    Only terms that both have count, so padding a caption gains nothing.
    """
    told, true = terms(caption), terms(reference)
    return min(1.0, len(told & true) / min(_ENOUGH_TERMS, len(true) or 1))


class Support(CaptionMetric):
    """1 if the reference has all of a caption's clinical terms; less for each one that it lacks.

    An unofficial stand-in for `entailment` that needs no model. It is the product of two factors:

    - Truth: 1, times 0.6 for each of the caption's claims that the reference lacks. The claims are
      its clinical word stems, with their negation, and any mention of an arrow or a patient. All
      names of a modality, such as `X-ray` and `radiograph`, are one stem.
    - Informativeness: a quarter for each clinical stem that both texts have, up to 1. If the
      reference has fewer than four, it is the share of those. So `An image.` scores 0, and padding
      gains nothing.
    """

    name = "support"

    def compare(self, evaluation: Evaluation[str], reporter: Reporter) -> Iterator[float]:
        for caption, reference in zip(evaluation.predicted, evaluation.gold, strict=True):
            unsupported = len(claims(caption) - claims(reference))
            yield _PER_UNSUPPORTED_TERM**unsupported * informativeness(caption, reference)

    def table(self, captions: Sequence[str], references: Sequence[str]) -> "Floats":
        """Return the score of every pair (captions x references), by one matrix product."""
        both = (captions, references)
        borne_out, claimed, _ = shared_counts(*(list(map(claims, texts)) for texts in both))
        shared, _, true = shared_counts(*(list(map(terms, texts)) for texts in both))
        informative = (shared / true.clip(1, _ENOUGH_TERMS)).clip(max=1)
        scores: Floats = _PER_UNSUPPORTED_TERM ** (claimed - borne_out) * informative
        return scores


class SupportByModel(PreparedMetric):
    """The base of `entailment` and `alignscore`, to whose models `An image.` is true."""

    cheap = False
    cheap_term = Support.name

    informative: bool | Literal["auto"] = "auto"
    """Count a caption in full only if it shares four clinical terms with its reference. `auto`
    does so as a reward, a utility, `tune_for` or `stop_on`, and not in a score."""

    def settings(self) -> Mapping[str, Any]:
        is_auto = self.informative == "auto"
        return self.model_dump(mode="json", exclude={"informative"} if is_auto else None)

    def measure(self, evaluation: Evaluation[str], reporter: Reporter) -> list[float]:
        values = super().measure(evaluation, reporter)
        return _discounted(values, evaluation) if self.informative is True else values

    def judge(
        self, corpus: Sequence[Any], reporter: Reporter
    ) -> Callable[[Evaluation[Any]], list[float]]:
        judge = super().judge(corpus, reporter)
        return (lambda batch: _discounted(judge(batch), batch)) if self.informative else judge


def _discounted(values: Sequence[float], evaluation: Evaluation[str]) -> list[float]:
    rows = zip(values, evaluation.predicted, evaluation.gold, strict=True)
    return [value * informativeness(caption, reference) for value, caption, reference in rows]
