"""Finds a caption's clinical phrases, and says whether another caption has them. English only.

As in RAKE (Rose et al., 2010), a phrase is a run of words between stop words. As in NegEx (Chapman
et al., 2001), triggers such as `no` and `is not seen` negate the phrases beside them.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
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
    only longer
"""
_STOP_WORDS = FUNCTION_WORDS | set(_STOP_TEXT.split())
# These belong to a phrase, as in `CT scan`, but another caption need not repeat them.
_GENERIC_TEXT = "image images imaging scan scans view views section picture study examination"
_GENERIC = frozenset(_GENERIC_TEXT.split())
_TRIGGER = re.compile(
    # `with and without contrast`, `not only a mass` and `cannot exclude a mass` deny nothing.
    r"\b(?:no|(?:can)?not(?! only| exclude| rule)|(?<!with and )(?<!with or )without|neither|nor"
    r"|absence|absent|(?:lack|free)(?= of\b)|negative(?= for\b))\b(?![-/])",
    re.IGNORECASE,
)
# All that may stand between a trigger and its phrase, as in `did not show any sign of a`.
_FILLER = (
    r"(?:\s|\b(?:an?|the|any|other|evidence|signs?|of|for|visible|marked"
    r"|show|reveal|demonstrate)\b)*"
)
_AFTER_TRIGGER = re.compile(_FILLER, re.IGNORECASE)
# What hands a negation on to the next phrase: a list, or `no clear sign of`.
_HANDS_ON = re.compile(
    rf"\s*,\s*|(?:\s*,?\s*n?or|\s+(?:evidence|signs?)|(?:(?<=findings)|(?<=features)) of){_FILLER}",
    re.IGNORECASE,
)
_LIST_TO_OR = re.compile(r"(?:, *[\w-]+(?: [\w-]+){0,2}){0,8},? n?or\b", re.IGNORECASE)
_NEGATED_AFTERWARDS = re.compile(
    r"\s+(?:(?:is|are|was|were)\s+absent"
    r"|(?:(?:is|are|was|were|can|could)\s*)?(?:not|no\s+longer)\s+(?:be\s+)?"
    r"(?:seen|visible|visuali[sz]ed|identified|observed|detected|evident|present|noted|found))\b",
    re.IGNORECASE,
)
_IN_PLACE = re.compile(r"\s+(?:of|in|on|at|to|within)\s+(?:(?:the|an?)\s+)?", re.IGNORECASE)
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


def negated_spans(caption: str) -> list[tuple[int, int]]:
    """Return where the caption's negated phrases start and end, in order."""
    if not _TRIGGER.search(caption):  # As in nine captions of ten.
        return []
    return [(run.start, run.end) for run in _runs(caption) if run.before or run.after]


@dataclass
class _Run:
    """The words between two stop words, with the triggers that negate them."""

    kind: str
    start: int
    end: int
    before: str
    after: str = ""


def _phrases(caption: str) -> Iterator[Phrase]:
    for run in _runs(caption):
        text = caption[run.start : run.end]
        terms = frozenset((stem, bool(run.before or run.after)) for stem in _stems(text, run.kind))
        if run.before:
            text = f"{run.before if run.before in ('not', 'without') else 'no'} {text}"
        yield Phrase(text + run.after, [(run.start, run.end)], terms)


def _runs(caption: str) -> list[_Run]:
    runs: list[_Run] = []
    trigger, reach, done = "", _AFTER_TRIGGER, 0
    for kind, group in groupby(_TOKEN.finditer(caption), lambda token: _kind(token, caption)):
        tokens = list(group)
        if kind == "trigger":
            trigger, reach, done = tokens[-1][0].lower(), _AFTER_TRIGGER, tokens[-1].end()
        elif kind != "stop":
            start, end = tokens[0].start(), tokens[-1].end()
            # `without contrast, fluid is seen` is no list.
            is_aside = caption.startswith(",", done) and not _LIST_TO_OR.match(caption, done)
            if not reach.fullmatch(caption, done, start) or (trigger == "without" and is_aside):
                trigger = ""
            runs.append(_Run(kind, start, end, trigger))
            if afterwards := _NEGATED_AFTERWARDS.match(caption, end):
                _negate_subject(runs, afterwards[0], caption)
            reach, done = _HANDS_ON, end
    return runs


def _negate_subject(runs: list[_Run], denial: str, caption: str) -> None:
    """In `air or fluid in the chest is not seen`, negate the air and the fluid, not the chest."""
    joiners = ("or", "and") if denial.split()[0].lower() in ("are", "were") else ("or",)
    for at in reversed(range(len(runs))):
        joint = caption[runs[at - 1].end : runs[at].start] if at else ""
        if not _IN_PLACE.fullmatch(joint):
            runs[at].after = denial
            if joint.strip().lower() not in joiners:
                return


def _kind(token: re.Match[str], caption: str) -> str:
    # In capitals, `AS` and `OR` are abbreviations.
    is_abbreviation = len(token[0]) > 1 and token[0].isupper() and not caption.isupper()
    if not is_abbreviation and _TRIGGER.match(caption, token.start()):
        return "trigger"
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
