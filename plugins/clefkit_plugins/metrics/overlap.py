"""The caption metrics that count shared words: ROUGE-1, BLEU, CIDEr-D and METEOR.

- ROUGE-1 (Lin, 2004) has the values of the rouge-score package, with no stemmer.
- Sentence BLEU (Papineni et al., 2002) is as the organisers computed it.
- CIDEr-D (Vedantam et al., 2015) has the values of the COCO caption evaluator.
- METEOR (Banerjee and Lavie, 2005) is NLTK's.
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cache, lru_cache, partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Literal
from zipfile import BadZipFile

from clefkit.api import (
    Citation,
    Evaluation,
    LeaderboardColumn,
    Reporter,
    UnavailableError,
    clean_caption,
)
from clefkit_plugins.bibliography import works
from clefkit_plugins.metrics.hub import fetch_nltk_data
from clefkit_plugins.metrics.text import (
    CaptionMetric,
    CompareFn,
    Ngrams,
    PreparedMetric,
    content_words,
    ngrams,
    shared_counts,
)

if TYPE_CHECKING:
    from clefkit_plugins.metrics.text import Floats

# As in rouge-score, any other letter splits a word: `sjögren` is `sj` and `gren`.
_WORD = re.compile(r"[a-z0-9]+")

_CIDER_ORDERS = (1, 2, 3, 4)
_CIDER_LENGTH_SIGMA = 6
_CIDER_SCALE = 10

_Weights = dict[tuple[str, ...], float]


class Rouge1(CaptionMetric):
    """F-measure of the words that a caption shares with its reference.

    From 2023, both texts are cleaned first: lower case, `number` for each run of digits, and no
    ASCII punctuation. A non-ASCII letter splits a word, as in the official scorer. It matches
    rouge-score to 4e-15 on 3,889 pairs.
    """

    name = "rouge1"
    leaderboard_column = LeaderboardColumn("ROUGE-1", aliases=("ROUGE",))

    cleaning: Literal["stopwords", "numbers"] = "numbers"
    """`numbers` turns digits into `number` (from 2023); `stopwords` drops stop words (2022)."""

    def citations(self) -> list[Citation]:
        return super().citations() + works("lin2004rouge")

    def compare(self, evaluation: Evaluation[str], reporter: Reporter) -> Iterator[float]:
        for predicted, gold in zip(evaluation.predicted, evaluation.gold, strict=True):
            left, right = _occurrences(predicted, self.cleaning), _occurrences(gold, self.cleaning)
            if left and right:
                yield 2 * len(left & right) / (len(left) + len(right))
            else:
                # In 2022 the rule for two empty texts applied after the cleaning.
                yield float(
                    self.cleaning == "stopwords"
                    and not (content_words(predicted) or content_words(gold))
                )

    def table(self, captions: Sequence[str], references: Sequence[str]) -> "Floats":
        """Return the score of every pair (captions x references), by one matrix product."""
        import numpy as np  # Listing the metrics does not load it.

        texts = [*captions, *references]
        found = [_occurrences(text, self.cleaning) for text in texts]
        cleaned = content_words if self.cleaning == "stopwords" else str
        empty = np.array(
            [not (words or cleaned(text)) for words, text in zip(found, texts, strict=True)]
        )
        rows, cols = slice(len(captions)), slice(len(captions), None)
        shared, written, true = shared_counts(found[rows], found[cols])
        values = 2 * shared / (written + true).clip(min=1)
        return np.where(empty[rows, None] & empty[cols], 1.0, values)


# Rewards and consensus compare each text many times in a row.
@lru_cache(maxsize=16_384)
def _occurrences(caption: str, cleaning: str) -> frozenset[str]:
    """Number the repeats of each word, so that a set intersection counts the clipped matches."""
    text = " ".join(content_words(caption)) if cleaning == "stopwords" else clean_caption(caption)
    counts = Counter(_WORD.findall(text))
    repeats = [
        f"{word} {n}" for word, count in counts.items() if count > 1 for n in range(1, count)
    ]
    return frozenset([*counts, *repeats])


class Bleu(CaptionMetric):
    """The BLEU-4 of 2021, on stems and without stop words, as NLTK 3.2.2 computed it.

    The lowest n-gram order with no match is dropped, with all higher orders, and the rest keep
    their weights. It matches values from the organisers' evaluator, and NLTK 3.2.2 on 3,889 pairs,
    to 1e-6.
    """

    name = "bleu"
    leaderboard_column = LeaderboardColumn("BLEU")

    stem: bool = True
    """Reduce words to their Snowball stems, as in 2021 but not in 2022."""

    def citations(self) -> list[Citation]:
        return super().citations() + works("papineni2002bleu")

    def compare(self, evaluation: Evaluation[str], reporter: Reporter) -> Iterator[float]:
        stem = _stemmer() if self.stem else str
        for pair in zip(evaluation.predicted, evaluation.gold, strict=True):
            predicted, gold = ([stem(word) for word in content_words(text)] for text in pair)
            # Here the rule for two empty texts applies after the cleaning.
            yield _sentence_bleu(predicted, gold, orders=4) if predicted or gold else 1.0


class Bleu1(CaptionMetric):
    """The share of a caption's words that are in its reference, with a penalty for brevity.

    The texts are cleaned as for `rouge1`. It matches NLTK to 4e-15 on 3,889 pairs.
    """

    name = "bleu1"
    leaderboard_column = LeaderboardColumn("BLEU-1")

    def citations(self) -> list[Citation]:
        return super().citations() + works("papineni2002bleu")

    def compare(self, evaluation: Evaluation[str], reporter: Reporter) -> Iterator[float]:
        for predicted, gold in zip(evaluation.predicted, evaluation.gold, strict=True):
            yield _sentence_bleu(
                clean_caption(predicted).split(), clean_caption(gold).split(), orders=1
            )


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


class Cider(PreparedMetric):
    """Cosine of n-gram counts, weighted by their rarity among the references. From 0 to 10.

    This is CIDEr-D, on texts cleaned as for `rouge1`. The idf comes from the references being
    scored, so a single image has no score. It matches pycocoevalcap to 4e-15 on 3,889 pairs.
    """

    name = "cider"
    leaderboard_column = LeaderboardColumn("CIDEr", high=10)

    def citations(self) -> list[Citation]:
        return super().citations() + works("vedantam2015cider")

    def prepare(self, references: Sequence[str], reporter: Reporter) -> CompareFn:
        if len(references) == 1:
            raise UnavailableError("cider weighs words by rarity, so it needs several images.")
        texts = [clean_caption(caption).split() for caption in references]
        document_counts = Counter(
            ngram for words in texts for order in _CIDER_ORDERS for ngram in ngrams(words, order)
        )
        return partial(_cider, document_counts, len(references))


def _cider(
    document_counts: Ngrams, documents: int, evaluation: Evaluation[str], reporter: Reporter
) -> Iterator[float]:
    def tf_idf(words: Sequence[str], order: int) -> _Weights:
        return {
            ngram: count * math.log(documents / document_counts.get(ngram, 1))
            for ngram, count in ngrams(words, order).items()
        }

    for pair in zip(evaluation.predicted, evaluation.gold, strict=True):
        predicted, gold = (clean_caption(caption).split() for caption in pair)
        cosines = (
            _cosine(tf_idf(predicted, order), tf_idf(gold, order)) for order in _CIDER_ORDERS
        )
        length_penalty = math.exp(
            -((len(predicted) - len(gold)) ** 2) / (2 * _CIDER_LENGTH_SIGMA**2)
        )
        yield _CIDER_SCALE * length_penalty * math.fsum(cosines) / len(_CIDER_ORDERS)


def _cosine(predicted: _Weights, gold: _Weights) -> float:
    # Clipped, so that repeating a rare word earns nothing.
    shared = sum(min(predicted.get(ngram, 0), weight) * weight for ngram, weight in gold.items())
    norms = math.hypot(*predicted.values()) * math.hypot(*gold.values())
    return shared / norms if norms else 0.0


class Meteor(PreparedMetric):
    """Matches words, then stems, then WordNet synonyms; favours recall and unbroken runs.

    This is NLTK's METEOR, not the Java one, on texts cleaned as for `rouge1`. It equals NLTK's
    values with the real WordNet on 663 pairs. It needs `python -m nltk.downloader wordnet`.
    """

    name = "meteor"
    leaderboard_column = LeaderboardColumn("METEOR")
    cheap = False

    def citations(self) -> list[Citation]:
        return super().citations() + works("banerjee2005meteor")

    def download_data(self, reporter: Reporter) -> None:
        fetch_nltk_data("corpora/wordnet", reporter)

    def prepare(self, references: Sequence[str], reporter: Reporter) -> CompareFn:
        from nltk.corpus import wordnet
        from nltk.stem.porter import PorterStemmer
        from nltk.translate.meteor_score import single_meteor_score

        try:
            # Fail now: NLTK would load WordNet only at the first word with no other match.
            wordnet.ensure_loaded()
        except (LookupError, OSError, BadZipFile) as error:
            raise UnavailableError(
                "WordNet is missing or damaged. Run: python -m nltk.downloader wordnet"
            ) from error
        stemmer = SimpleNamespace(stem=cache(PorterStemmer().stem))
        synonyms = SimpleNamespace(synsets=cache(wordnet.synsets))

        def compare(evaluation: Evaluation[str], reporter: Reporter) -> Iterator[float]:
            for predicted, gold in zip(evaluation.predicted, evaluation.gold, strict=True):
                yield single_meteor_score(
                    clean_caption(gold).split(),
                    clean_caption(predicted).split(),
                    stemmer=stemmer,
                    wordnet=synonyms,
                )

        return compare
