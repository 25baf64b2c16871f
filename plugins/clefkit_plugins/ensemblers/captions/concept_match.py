"""Scores how well a caption's words match the concepts that a tagger predicts."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import TypeAlias

import numpy as np

from clefkit.api import Concepts, Example
from clefkit_plugins.ensemblers.captions.pool import Floats
from clefkit_plugins.metrics.words import STOP_WORDS

Keywords: TypeAlias = Mapping[str, Mapping[str, float]]
"""For each concept, the words that predict it best, each with P(concept | word in caption)."""

_KEYWORDS_PER_CONCEPT = 20
_SMOOTHING = 5
"""Added to the denominator of P(concept | word), so that rare words score low."""


def learn_keywords(captioned: Sequence[Example], tagged: Sequence[Example]) -> Keywords:
    """Names can mislead: captions of `X-Ray Computed Tomography` say `CT`, not `X-ray`."""
    concepts_of = {example.digest: example.concepts for example in tagged}
    totals: Counter[str] = Counter()
    by_concept: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for example in (one for one in captioned if one.digest in concepts_of):
        words = sorted(_words(example.caption))
        totals.update(words)
        for cui in concepts_of[example.digest]:
            by_concept[cui].update(words)
    keywords = {}
    for cui, counts in by_concept.items():
        scored = [(word, count / (totals[word] + _SMOOTHING)) for word, count in counts.items()]
        keywords[cui] = dict(sorted(scored, key=lambda pair: -pair[1])[:_KEYWORDS_PER_CONCEPT])
    return keywords


def by_keywords(captions: Sequence[str], concepts: Concepts, keywords: Keywords) -> Floats:
    """For each caption, average over the concepts the probability of its best keyword."""
    tables = [keywords[cui] for cui in concepts if cui in keywords]
    best = [
        [max((table[word] for word in words & table.keys()), default=0) for table in tables]
        for words in map(_words, captions)
    ]
    return np.array([fmean(row) if row else 0.0 for row in best])


def by_names(captions: Sequence[str], concepts: Concepts, names: Mapping[str, str]) -> Floats:
    """For each caption, average over the concepts the fraction of the name's words that it has."""
    named = [words for cui in concepts if (words := _words(names.get(cui, "")))]
    sums = [sum(len(words & name) / len(name) for name in named) for words in map(_words, captions)]
    return np.array([total / len(named) if named else 0.0 for total in sums])


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.lower())) - STOP_WORDS
