"""Sentence BLEU (Papineni et al., 2002), as the organisers computed it."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache

from clefkit.api import Evaluation, Reporter
from clefkit_plugins.metrics.text import CaptionMetric, clean
from clefkit_plugins.metrics.words import content_words, ngrams


class Bleu(CaptionMetric):
    """The BLEU-4 of 2021, on stems and without stop words, as NLTK 3.2.2 computed it."""

    name = "bleu"

    stem: bool = True
    """Reduce words to their Snowball stems, as in 2021 but not in 2022."""

    def compare(self, evaluation: Evaluation[str], reporter: Reporter) -> Iterator[float]:
        stem = _stemmer() if self.stem else str
        for pair in zip(evaluation.predicted, evaluation.gold, strict=True):
            predicted, gold = ([stem(word) for word in content_words(text)] for text in pair)
            # Here the rule for two empty texts applies after the cleaning.
            yield _sentence_bleu(predicted, gold, orders=4) if predicted or gold else 1.0


class Bleu1(CaptionMetric):
    """The share of a caption's words that are in its reference, with a penalty for brevity."""

    name = "bleu1"

    def compare(self, evaluation: Evaluation[str], reporter: Reporter) -> Iterator[float]:
        for predicted, gold in zip(evaluation.predicted, evaluation.gold, strict=True):
            yield _sentence_bleu(clean(predicted).split(), clean(gold).split(), orders=1)


def _stemmer() -> Callable[[str], str]:
    from nltk.stem.snowball import EnglishStemmer

    return cache(EnglishStemmer().stem)


def _sentence_bleu(predicted: Sequence[str], gold: Sequence[str], orders: int) -> float:
    log_precisions = []
    for order in range(1, orders + 1):
        counts = ngrams(predicted, order)
        matches = (counts & ngrams(gold, order)).total()
        if not matches:
            # NLTK 3.2.2 dropped this order and those above; the rest kept their weights.
            break
        log_precisions.append(math.log(matches / counts.total()))
    if not log_precisions:
        return 0.0
    log_brevity = min(0.0, 1 - len(gold) / len(predicted))
    return math.exp(log_brevity + math.fsum(log_precisions) / orders)
