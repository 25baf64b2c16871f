"""What the caption metrics share: the organisers' text cleaning, and their rule for empty texts."""

import re
import string
from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

from clefkit.api import Evaluation, Metric, Reporter

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)

CompareFn: TypeAlias = Callable[[Evaluation[str], Reporter], Iterable[float]]


def without_punctuation(text: str) -> str:
    return text.translate(_NO_PUNCTUATION)


def clean(caption: str) -> str:
    """The cleaning from 2023 on: `T2-weighted 3.5 cm` gives `tnumberweighted numbernumber cm`."""
    return without_punctuation(re.sub(r"\d+", "number", caption.lower()))


class CaptionMetric(Metric):
    """Scores 1 where both texts are empty before any cleaning, as the organisers do."""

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
        """Do that setup, and return a function like `compare`. `judge` calls this only once."""

    def compare(self, evaluation: Evaluation[str], reporter: Reporter) -> Iterable[float]:
        return self.prepare(evaluation.gold, reporter)(evaluation, reporter)

    def judge(
        self, corpus: Sequence[Any], reporter: Reporter
    ) -> Callable[[Evaluation[Any]], list[float]]:
        compare = self.prepare(corpus, reporter)
        return lambda batch: self._score_empty(compare(batch, _NoWarnings()), batch)


class _NoWarnings(Reporter):
    """For `judge`: sampled captions are often empty or too long, which the user cannot mend."""

    def warn(self, message: str) -> None:
        pass
