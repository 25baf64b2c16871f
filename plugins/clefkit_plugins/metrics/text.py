"""What the caption metrics share: the organisers' text cleaning, and their rule for empty texts."""

import re
import string
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from clefkit.api import Evaluation, Metric, Reporter

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    Floats: TypeAlias = NDArray[np.float64]

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)

CompareFn: TypeAlias = Callable[[Evaluation[str], Reporter], Iterable[float]]

Ngrams = Counter[tuple[str, ...]]

# NLTK's English stop words, less those with an apostrophe: none survives the cleaning.
_STOP_WORDS_TEXT = """
    a about above after again against ain all am an and any are aren as at be because been before
    being below between both but by can couldn d did didn do does doesn doing don down during each
    few for from further had hadn has hasn have haven having he her here hers herself him himself
    his how i if in into is isn it its itself just ll m ma me mightn more most mustn my myself needn
    no nor not now o of off on once only or other our ours ourselves out over own re s same shan she
    should shouldn so some such t than that the their theirs them themselves then there these they
    this those through to too under until up ve very was wasn we were weren what when where which
    while who whom why will with won wouldn y you your yours yourself yourselves
"""
STOP_WORDS = frozenset(_STOP_WORDS_TEXT.split())

# Without ASCII punctuation, NLTK 3.2.2's tokenizer splits only at white space and after the third
# letter of these words. Today's also splits at curly quotes and dashes, which changes scores.
_FUSED_WORDS = re.compile(r"\b(?:cannot|gimme|gonna|gotta|lemme|wanna(?= |\Z))\b", re.IGNORECASE)


def without_punctuation(text: str) -> str:
    return text.translate(_NO_PUNCTUATION)


class CaptionMetric(Metric):
    """The base of caption metrics. Two texts that are empty before cleaning score 1."""

    task = "captions"

    @abstractmethod
    def compare(self, evaluation: Evaluation[str], reporter: Reporter) -> Iterable[float]:
        """Yield a value for every image. The texts arrive uncleaned."""

    def measure(self, evaluation: Evaluation[str], reporter: Reporter) -> list[float]:
        return self._score_empty(self.compare(evaluation, reporter), evaluation)

    def _score_empty(self, values: Iterable[float], evaluation: Evaluation[str]) -> list[float]:
        rows = zip(values, evaluation.predicted, evaluation.gold, strict=True)
        return [value if predicted or gold else 1.0 for value, predicted, gold in rows]


class PreparedMetric(CaptionMetric):
    """A metric that first loads a model or counts words in the references."""

    @abstractmethod
    def prepare(self, references: Sequence[str], reporter: Reporter) -> CompareFn:
        """Load or count, and return a function like `compare`. `judge` calls this only once."""

    def compare(self, evaluation: Evaluation[str], reporter: Reporter) -> Iterable[float]:
        return self.prepare(evaluation.gold, reporter)(evaluation, reporter)

    def judge(
        self, corpus: Sequence[Any], reporter: Reporter
    ) -> Callable[[Evaluation[Any]], list[float]]:
        compare = self.prepare(corpus, reporter)
        return lambda batch: self._score_empty(compare(batch, _NoWarnings()), batch)


class _NoWarnings(Reporter):
    """Drops warnings. Sampled captions are often empty or too long, which no user can mend."""

    def warn(self, message: str) -> None:
        pass


def content_words(caption: str) -> list[str]:
    """Return the words as cleaned in 2021 and 2022: lower case, no punctuation, no stop words."""
    text = without_punctuation(caption.lower())
    text = _FUSED_WORDS.sub(lambda fused: f" {fused[0][:3]} {fused[0][3:]} ", text)
    return [word for word in text.split() if word not in STOP_WORDS]


def ngrams(words: Sequence[str], order: int) -> Ngrams:
    return Counter(zip(*(words[start:] for start in range(order)), strict=False))


def shared_counts(
    rows: Sequence[Collection[Hashable]], columns: Sequence[Collection[Hashable]]
) -> "tuple[Floats, Floats, Floats]":
    """Return the size of each pair of sets' intersection, and the sets' own, shaped to match."""
    import numpy as np  # Listing the metrics does not load it.

    sets = [*rows, *columns]
    sizes = np.array([len(items) for items in sets], dtype=np.int64)
    place_of: dict[Hashable, int] = {}
    places = [place_of.setdefault(item, len(place_of)) for items in sets for item in items]
    has = np.zeros((len(sets), len(place_of)), dtype=np.float32)
    has[np.arange(len(sets)).repeat(sizes), places] = 1
    shared = (has[: len(rows)] @ has[len(rows) :].T).astype(np.float64)
    counts = sizes.astype(np.float64)
    return shared, counts[: len(rows), None], counts[None, len(rows) :]
