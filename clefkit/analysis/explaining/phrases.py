"""Finds a caption's clinical phrases, and says whether another caption has them. English only.

As in RAKE (Rose et al., 2010), a phrase is a run of words between stop words. As in NegEx (Chapman
et al., 2001), a word is negated from a trigger such as `no` to the end of its clause.
"""

import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import groupby
from typing import Literal, NamedTuple

from nltk.stem import PorterStemmer

from clefkit.api.grammar import FUNCTION_WORDS

_STOP_TEXT = """
    about above across along around before behind below beside near over under up down upon via
    following due all any some other same very more most such each either neither nor while when
    where who whose can could may might will would his her she he they we our being
    seen noted shown observed identified visible visualized visualised found present performed taken
    obtained done depict depicted indicate indicated display displays displayed displaying
    illustrates illustrating suggesting suggests suggestive consistent compatible representing
    confirming confirms confirmed measuring measures measured approximately marked denotes
    note evidence presence absence sign signs figure fig panel patient patients case
"""
_STOP_WORDS = FUNCTION_WORDS | set(_STOP_TEXT.split())
# These belong to a phrase, as in `CT scan`, but another caption need not repeat them.
_GENERIC_TEXT = "image images imaging scan scans view views section picture study examination"
_GENERIC = frozenset(_GENERIC_TEXT.split())
_NEGATES = frozenset(["no", "not", "without", "absence", "neither"])
_ENDS_NEGATION = re.compile(r"[.;:]|but|with|however|which|while|(show|demonstrat|reveal)(e?s|ing)")
_TOKEN = re.compile(
    r"(?P<pointer>\b(?:(?:white|black|red|yellow|blue|green|orange|open|solid|long|short|thin|thick"
    r"|small|large|curved|dashed|dotted) )*(?:arrow ?heads?|arrows?|asterisks?|stars?)\b)"
    r"|(?P<size>\b\d+(?:[.,]\d+)?(?: ?[x\u00d7] ?\d+(?:[.,]\d+)?)*[ -]?[cm]m\b)"
    r"|(?P<word>\w+(?:(?:[-/'\u2019]|(?<=\d)\.(?=\d))\w+)*)"
    r"|[^\w\s]",
    re.IGNORECASE,
)
_PART = re.compile(r"\d+(?:\.\d+)?|[^\W\d_]+\d*")
_stem = lru_cache(maxsize=65_536)(PorterStemmer().stem)

Terms = frozenset[tuple[str, bool]]
"""Word stems, each with whether it is negated."""


class Phrase(NamedTuple):
    text: str
    spans: list[tuple[int, int]]
    terms: Terms

    def share_in(self, caption: str) -> float:
        """Return the share of the phrase's words that the caption has, in any order."""
        return len(self.terms & _terms_of(caption)) / len(self.terms)

    def is_in(self, caption: str) -> bool:
        return self.terms <= _terms_of(caption)


class _Token(NamedTuple):
    kind: Literal["word", "size", "stop"]
    start: int
    end: int
    terms: Terms


def clinical_phrases(caption: str) -> list[Phrase]:
    """A size such as `4 cm` stands alone, as it may be wrong where the finding is right."""
    found: dict[Terms, Phrase] = {}
    for kind, group in groupby(_tokens(caption), lambda token: token.kind):
        tokens = list(group)
        terms: Terms = frozenset().union(*(token.terms for token in tokens))
        # A lone number or letter labels a panel.
        if kind != "stop" and any(len(stem) > 1 and stem[0].isalpha() for stem, _ in terms):
            start, end = tokens[0].start, tokens[-1].end
            negation = "no " if any(is_negated for _, is_negated in terms) else ""
            phrase = found.setdefault(terms, Phrase(negation + caption[start:end], [], terms))
            phrase.spans.append((start, end))
    return list(found.values())


@lru_cache(maxsize=8192)
def _terms_of(caption: str) -> Terms:
    return frozenset().union(*(token.terms for token in _tokens(caption)))


def _tokens(caption: str) -> Iterator[_Token]:
    is_negated = False
    for match in _TOKEN.finditer(caption):
        text = match[0].lower()
        is_negated = text in _NEGATES or (is_negated and not _ENDS_NEGATION.fullmatch(text))
        # In capitals, `AS` and `OR` are abbreviations.
        is_abbreviation = len(text) > 1 and match[0].isupper() and not caption.isupper()
        is_stop = text in _STOP_WORDS and not is_abbreviation
        if match["size"] or (match["word"] and not is_stop):
            parts = _PART.findall(text.replace("x", " ") if match["size"] else text)
            terms = frozenset((_stem(part), is_negated) for part in parts if part not in _GENERIC)
            yield _Token("size" if match["size"] else "word", *match.span(), terms)
        else:
            yield _Token("stop", *match.span(), frozenset())
