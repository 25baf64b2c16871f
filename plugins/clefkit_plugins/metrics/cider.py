"""CIDEr-D (Vedantam et al., 2015), with the values of the COCO caption evaluator."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial

from clefkit.api import Evaluation, Reporter, UnavailableError
from clefkit_plugins.metrics.text import CompareFn, PreparedMetric, clean
from clefkit_plugins.metrics.words import Ngrams, ngrams

_ORDERS = (1, 2, 3, 4)
_LENGTH_SIGMA = 6
_SCALE = 10

_Weights = dict[tuple[str, ...], float]


class Cider(PreparedMetric):
    """Cosine of n-gram counts, weighted by their rarity among the references. From 0 to 10."""

    name = "cider"

    def prepare(self, references: Sequence[str], reporter: Reporter) -> CompareFn:
        if len(references) == 1:
            raise UnavailableError("cider weighs words by rarity, so it needs several images.")
        texts = [clean(caption).split() for caption in references]
        document_counts = Counter(
            ngram for words in texts for order in _ORDERS for ngram in ngrams(words, order)
        )
        return partial(_compare, document_counts, len(references))


def _compare(
    document_counts: Ngrams, documents: int, evaluation: Evaluation[str], reporter: Reporter
) -> Iterator[float]:
    def tf_idf(words: Sequence[str], order: int) -> _Weights:
        return {
            ngram: count * math.log(documents / document_counts.get(ngram, 1))
            for ngram, count in ngrams(words, order).items()
        }

    for pair in zip(evaluation.predicted, evaluation.gold, strict=True):
        predicted, gold = (clean(caption).split() for caption in pair)
        cosines = (_cosine(tf_idf(predicted, order), tf_idf(gold, order)) for order in _ORDERS)
        length_penalty = math.exp(-((len(predicted) - len(gold)) ** 2) / (2 * _LENGTH_SIGMA**2))
        yield _SCALE * length_penalty * math.fsum(cosines) / len(_ORDERS)


def _cosine(predicted: _Weights, gold: _Weights) -> float:
    # Clipped, so that repeating a rare word earns nothing.
    shared = sum(min(predicted.get(ngram, 0), weight) * weight for ngram, weight in gold.items())
    norms = math.hypot(*predicted.values()) * math.hypot(*gold.values())
    return shared / norms if norms else 0.0
