"""Finds a caption's clinical phrases, and says whether another caption has them. English only.

As in RAKE (Rose et al., 2010), a phrase is a run of words between stop words. As in NegEx (Chapman
et al., 2001), triggers such as `no` and `is not seen` negate the phrases beside them.
"""

import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

from clefkit.api.grammar import FUNCTION_WORDS

_STOP_TEXT = """
    about above across along around before behind below beside near over under up down upon via
    following due all any some other same very more most such each either neither nor while when
    where who whose can could may might will would his her she he they we our being
    seen noted shown observed identified visible visualized visualised found present performed taken
    obtained done depict depicted indicate indicated display displays displayed displaying
    illustrates illustrating suggesting suggests suggestive consistent compatible representing
    confirming confirms confirmed measuring measures measured approximately marked denotes
    note evidence presence absence absent sign signs figure fig panel patient patients case
"""
_STOP_WORDS = FUNCTION_WORDS | set(_STOP_TEXT.split())
# These belong to a phrase, as in `CT scan`, but another caption need not repeat them.
_GENERIC_TEXT = "image images imaging scan scans view views section picture study examination"
_GENERIC = frozenset(_GENERIC_TEXT.split())
_TRIGGERS = frozenset(["no", "not", "without", "absence", "neither", "nor"])
# All that may stand between a trigger and its phrase, or between the phrases of a negated list.
_FILLER = r"(?:\s|\b(?:any|other|evidence|signs?|of|for)\b)*"
_AFTER_TRIGGER = re.compile(rf"{_FILLER}(?:an?\s+)?", re.IGNORECASE)
_IN_LIST = re.compile(r"\s*(?:,|,?\s*n?or)\s*", re.IGNORECASE)
_NEGATED_AFTERWARDS = re.compile(
    r"\s+(?:is|are|was|were)\s+(?:absent|not\s+(?:seen|visible|visuali[sz]ed|identified|observed"
    r"|present|noted|found))\b",
    re.IGNORECASE,
)
_TOKEN = re.compile(
    r"(?P<pointer>\b(?:(?:white|black|red|yellow|blue|green|orange|open|solid|long|short|thin|thick"
    r"|small|large|curved|dashed|dotted) )*(?:arrow ?heads?|arrows?|asterisks?|stars?)\b)"
    r"|(?P<size>\b\d+(?:[.,]\d+)?(?: ?[x\u00d7] ?\d+(?:[.,]\d+)?)*[ -]?[cm]m\b)"
    r"|(?P<word>(?:non )?\w+(?:(?:[-/'\u2019]|(?<=\d)\.(?=\d))\w+)*)"
    r"|[^\w\s]",
    re.IGNORECASE,
)
_PART = re.compile(r"\d+(?:\.\d+)?|[^\W\d_]+\d*")

Terms = frozenset[tuple[str, bool]]
"""Word stems, each with whether it is negated."""


class Phrase(NamedTuple):
    text: str
    spans: list[tuple[int, int]]
    terms: Terms

    def share_in(self, caption: str) -> float:
        """Return the share of the phrase's words that the caption has, in any order."""
        return len(self.terms & caption_terms(caption)) / len(self.terms)

    def is_in(self, caption: str) -> bool:
        return self.terms <= caption_terms(caption)


def clinical_phrases(caption: str) -> list[Phrase]:
    """Return the caption's distinct phrases.

    A size such as `4 cm` stands alone, as it may be wrong where the finding is right.
    """
    found: dict[Terms, Phrase] = {}
    for phrase in _phrases(caption):
        # A lone number or letter labels a panel.
        if any(len(stem) > 1 and stem[0].isalpha() for stem, _ in phrase.terms):
            found.setdefault(phrase.terms, phrase._replace(spans=[])).spans.extend(phrase.spans)
    return list(found.values())


@lru_cache(maxsize=8192)
def caption_terms(caption: str) -> Terms:
    """Return the terms of all the caption's phrases."""
    return frozenset().union(*(phrase.terms for phrase in _phrases(caption)))


def _phrases(caption: str) -> Iterator[Phrase]:
    trigger, reach, done = "", _AFTER_TRIGGER, 0
    for kind, group in groupby(_TOKEN.finditer(caption), lambda token: _kind(token, caption)):
        tokens = list(group)
        if kind == "stop":
            for token in tokens:
                if token[0].lower() in _TRIGGERS:
                    trigger, reach, done = token[0].lower(), _AFTER_TRIGGER, token.end()
            continue
        start, end = tokens[0].start(), tokens[-1].end()
        text, between = caption[start:end], caption[done:start]
        # `without contrast, fluid is seen` is no list.
        if not reach.fullmatch(between) or (trigger == "without" and between.strip() == ","):
            trigger = ""
        afterwards = _NEGATED_AFTERWARDS.match(caption, end)
        terms = frozenset((stem, bool(trigger or afterwards)) for stem in _stems(text, kind))
        if trigger:
            text = f"{trigger if trigger in ('not', 'without') else 'no'} {text}"
        yield Phrase(text + (afterwards[0] if afterwards else ""), [(start, end)], terms)
        reach, done = _IN_LIST, end


def _kind(token: re.Match[str], caption: str) -> str:
    # In capitals, `AS` and `OR` are abbreviations.
    is_abbreviation = len(token[0]) > 1 and token[0].isupper() and not caption.isupper()
    if token["word"] and (is_abbreviation or token[0].lower() not in _STOP_WORDS):
        return "words"
    return "size" if token["size"] else "stop"


def _stems(text: str, kind: str) -> Iterator[str]:
    text = text.lower().replace("x", " ") if kind == "size" else text.lower()
    parts = _PART.findall(re.sub(r"\bnon[- ]", "non", text))
    return (_stem(part) for part in parts if part not in _GENERIC)


@lru_cache(maxsize=65_536)
def _stem(word: str) -> str:
    from nltk.stem import PorterStemmer  # Too slow for --help.

    stem: str = PorterStemmer().stem(word)
    return stem
