"""How far a caption agrees with a tagger's concepts."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import TypeAlias

import numpy as np

from clefkit.api import Concepts, Example
from clefkit_plugins.ensemblers.captions.pool import Floats
from clefkit_plugins.metrics.words import STOP_WORDS

Cues: TypeAlias = Mapping[str, Mapping[str, float]]
"""For each concept, the words that point to it, each with the chance that its caption has it."""

_CUES_OF_A_CONCEPT = 20
_DOUBT = 5
"""A word counts as seen in this many more captions without the concept, so rare ones say little."""


def learn_cues(captioned: Sequence[Example], tagged: Sequence[Example]) -> Cues:
    """Names mislead: CT is `X-Ray Computed Tomography`, and its captions say `CT`, not `X-ray`."""
    concepts_of = {example.digest: example.concepts for example in tagged}
    everywhere: Counter[str] = Counter()
    beside: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for example in (one for one in captioned if one.digest in concepts_of):
        words = sorted(_words(example.caption))
        everywhere.update(words)
        for cui in concepts_of[example.digest]:
            beside[cui].update(words)
    cues = {}
    for cui, counts in beside.items():
        chances = [(word, count / (everywhere[word] + _DOUBT)) for word, count in counts.items()]
        cues[cui] = dict(sorted(chances, key=lambda one: -one[1])[:_CUES_OF_A_CONCEPT])
    return cues


def cued(captions: Sequence[str], concepts: Concepts, cues: Cues) -> Floats:
    """Return the strongest cue that each caption has, averaged over the concepts."""
    wanted = [cues[cui] for cui in concepts if cui in cues]
    if not wanted:
        return np.zeros(len(captions))
    return np.array(
        [
            fmean(max(map(own.__getitem__, said & own.keys()), default=0) for own in wanted)
            for said in map(_words, captions)
        ]
    )


def mentions(captions: Sequence[str], concepts: Concepts, names: Mapping[str, str]) -> Floats:
    """Return the share of a name's words that each caption has, averaged over the concepts."""
    wanted = [words for cui in concepts if (words := _words(names.get(cui, "")))]
    if not wanted:
        return np.zeros(len(captions))
    found = [sum(len(said & name) / len(name) for name in wanted) for said in map(_words, captions)]
    return np.array([total / len(wanted) for total in found])


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.lower())) - STOP_WORDS
