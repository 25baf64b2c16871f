"""METEOR (Banerjee and Lavie, 2005), as NLTK computes it."""

from collections.abc import Iterator, Sequence
from functools import cache
from types import SimpleNamespace
from zipfile import BadZipFile

from clefkit.api import Evaluation, Reporter, UnavailableError
from clefkit_plugins.metrics.text import CompareFn, PreparedMetric, clean


class Meteor(PreparedMetric):
    """Matches words, then stems, then WordNet synonyms; favours recall and unbroken runs."""

    name = "meteor"
    cheap = False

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
                    clean(gold).split(), clean(predicted).split(), stemmer=stemmer, wordnet=synonyms
                )

        return compare
