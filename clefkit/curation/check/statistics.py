"""Statistics of the labels, as in section 2 of Kaliosis et al. (2023)."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean, median

from clefkit.api import Concepts

_COMMONEST = 10
_COMMONEST_CAPTIONS = 5
_IMAGE_BANDS = (1, 2, 5, 10, 100, 1_000, 10_000)
_WORD_BANDS = (0, 1, 5, 10, 20, 40, 80, 160)

_WORD = re.compile(r"[^\W\d_][\w'-]*\w")
_STOP_WORDS_TEXT = """
    about above after all also an and any are as at be been before being below between both but by
    can could did do does during each for from had has have he her his if in into is it its more
    most no nor not of off on only or other our out over same she so some such than that the their
    them then there these they this those through to under until up very was we were when where
    which while who will with within without
"""
_STOP_WORDS = frozenset(_STOP_WORDS_TEXT.split())


@dataclass(frozen=True, kw_only=True)
class Band:
    """A bar of a histogram: how many values lie from `lowest` to `highest`."""

    lowest: int
    highest: int
    count: int


@dataclass(frozen=True, kw_only=True)
class CommonConcept:
    cui: str
    name: str | None
    images: int


@dataclass(frozen=True, kw_only=True)
class ConceptStatistics:
    images: int
    distinct: int
    mean_per_image: float
    most_per_image: int
    commonest: list[CommonConcept]
    long_tail: list[Band]
    """A histogram of the concepts, by their number of images."""


@dataclass(frozen=True, kw_only=True)
class CaptionStatistics:
    images: int
    distinct: int
    unique_share: float
    """The number of distinct captions divided by the number of captions."""
    fewest_words: int
    median_words: float
    mean_words: float
    most_words: int
    lengths: list[Band]
    """A histogram of the captions, by their number of words."""
    commonest: dict[str, int]
    """Only captions that occur more than once."""
    commonest_words: dict[str, int]
    """In lower case, without numbers, single letters and stop words."""


def describe_concepts(labels: Sequence[Concepts], names: Mapping[str, str]) -> ConceptStatistics:
    counts = Counter(cui for concepts in labels for cui in concepts)
    return ConceptStatistics(
        images=len(labels),
        distinct=len(counts),
        mean_per_image=fmean(map(len, labels)),
        most_per_image=max(map(len, labels)),
        commonest=[
            CommonConcept(cui=cui, name=names.get(cui), images=images)
            for cui, images in counts.most_common(_COMMONEST)
        ],
        long_tail=_histogram(list(counts.values()), _IMAGE_BANDS),
    )


def describe_captions(captions: Sequence[str]) -> CaptionStatistics:
    lengths = [len(caption.split()) for caption in captions]
    counts = Counter(" ".join(caption.split()) for caption in captions)
    words = Counter(
        word
        for caption in captions
        for word in _WORD.findall(caption.lower())
        if word not in _STOP_WORDS
    )
    return CaptionStatistics(
        images=len(captions),
        distinct=len(counts),
        unique_share=len(counts) / len(captions),
        fewest_words=min(lengths),
        median_words=median(lengths),
        mean_words=fmean(lengths),
        most_words=max(lengths),
        lengths=_histogram(lengths, _WORD_BANDS),
        commonest={text: n for text, n in counts.most_common(_COMMONEST_CAPTIONS) if n > 1},
        commonest_words=dict(words.most_common(_COMMONEST)),
    )


def _histogram(values: Sequence[int], starts: Sequence[int]) -> list[Band]:
    if not values:
        return []
    least, most = min(values), max(values)
    edges = [*(start for start in starts if start <= most), most + 1]
    return [
        Band(lowest=low, highest=end - 1, count=sum(low <= value < end for value in values))
        for low, end in pairwise(edges)
        if end > least
    ]
