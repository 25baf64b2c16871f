"""ROUGE-1 (Lin, 2004), with the values of the rouge-score package and no stemmer."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Literal

from clefkit.api import Evaluation, Reporter
from clefkit_plugins.metrics.text import CaptionMetric, clean
from clefkit_plugins.metrics.words import content_words

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

# As in rouge-score, any other letter splits a word: `sjögren` is `sj` and `gren`.
_WORD = re.compile(r"[a-z0-9]+")


class Rouge1(CaptionMetric):
    """F-measure of the words that a caption shares with its reference."""

    name = "rouge1"

    cleaning: Literal["stopwords", "numbers"] = "numbers"
    """`numbers` turns digits into `number` (from 2023); `stopwords` drops stop words (2022)."""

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

    def table(self, captions: Sequence[str], references: Sequence[str]) -> "NDArray[np.float64]":
        """Return the score of every pair (captions x references), by one matrix product."""
        import numpy as np  # Listing the metrics does not load it.

        texts = [*captions, *references]
        found = [_occurrences(text, self.cleaning) for text in texts]
        sizes = np.array([len(words) for words in found])
        column_of: dict[str, int] = {}
        columns = [column_of.setdefault(word, len(column_of)) for words in found for word in words]
        has = np.zeros((len(texts), len(column_of)), dtype=np.float32)
        has[np.arange(len(texts)).repeat(sizes), columns] = 1
        cleaned = content_words if self.cleaning == "stopwords" else str
        empty = np.array(
            [not (words or cleaned(text)) for words, text in zip(found, texts, strict=True)]
        )
        rows, cols = slice(len(captions)), slice(len(captions), None)
        values = 2 * (has[rows] @ has[cols].T) / (sizes[rows, None] + sizes[cols]).clip(min=1)
        return np.where(empty[rows, None] & empty[cols], 1.0, values)


# Rewards and consensus compare each text many times in a row.
@lru_cache(maxsize=1024)
def _occurrences(caption: str, cleaning: str) -> frozenset[str]:
    """Number the repeats of each word, so that a set intersection counts the clipped matches."""
    text = " ".join(content_words(caption)) if cleaning == "stopwords" else clean(caption)
    counts = Counter(_WORD.findall(text))
    repeats = [
        f"{word} {n}" for word, count in counts.items() if count > 1 for n in range(1, count)
    ]
    return frozenset([*counts, *repeats])
