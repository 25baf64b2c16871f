"""Candidates that stop early: a caption cut at the end of a clause or a phrase. English only."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache

from clefkit.api import Grammar

_OPENERS_TEXT = """
    of in on at with without from to for and after before during through which that
    shows? showed showing demonstrat(?:es?|ed|ing) reveal(?:s|ed|ing)? depict(?:s|ed|ing)?
"""
# A cut comes before a mark, or before a word that opens the next clause or phrase.
_BOUNDARY = re.compile(rf"[,;:.](?= )| \(| (?=(?:{'|'.join(_OPENERS_TEXT.split())}) )")
# What follows these may deny or doubt all that came before, as in `A mass was not found`.
_REVERSAL = re.compile(r"\b(?:is|are|was|were|has|have|had|can|could|cannot)\b|\?")
# These need what follows, as in `a mass extending into` and `between the aorta and`.
_PARTICIPLE = re.compile(r"(?:ing|ed) (?!of |show|demonstrat|reveal|\()")
_HALF_A_PAIR = re.compile(r"\b(?:between|both|either)\b(?!.* (?:and|or) )")
_SENTENCE_END = re.compile(r"[.;](?: |$)")
_WORD = re.compile(r"[^\W\d][\w-]{3,}")
_MAY_RECUR = frozenset(["with", "from", "left", "right"])
_EMPTY_END = re.compile(
    r"\b(?:in|show\w*|reveal\w*|demonstrat\w*) (?:the|an?) (?:patient|case|image|view|scan)(?! \w)"
)
_CACHED = 65_536


class Clauses:
    """Offers captions and their beginnings, if they read well."""

    def __init__(self, corpus: Iterable[str]) -> None:
        self._grammar = Grammar(corpus)
        # Neighbours' captions, and common openings, recur from image to image.
        self._reads_well = lru_cache(maxsize=_CACHED)(self._check)

    def candidates(self, captions: Sequence[str]) -> list[str]:
        """Return the captions, then their cuts. If none reads well, return the captions."""
        texts = dict.fromkeys([*captions, *(cut for text in captions for cut in cuts(text))])
        return list(filter(self._reads_well, texts)) or list(captions)

    def _check(self, caption: str) -> bool:
        return not (_is_padded(caption) or self._grammar.fault(caption))


def _is_padded(caption: str) -> bool:
    """Find words that add only overlap: `brain MRI showing the brain`, `a mass in the patient`."""
    first_sentence = _SENTENCE_END.split(caption.lower(), maxsplit=1)[0]
    words = [word for word in _WORD.findall(first_sentence) if word not in _MAY_RECUR]
    return len(set(words)) < len(words) or bool(_EMPTY_END.search(caption))


def cuts(caption: str) -> Iterator[str]:
    """Yield each beginning of a caption that ends at a boundary, with a full stop.

    A sentence's subject is not cut from its verb, so no cut asserts what its caption denied.
    """
    for boundary in _BOUNDARY.finditer(caption):
        at = boundary.start()
        start, rest = caption[:at].rstrip(" .,;:"), _SENTENCE_END.split(caption[at:], maxsplit=1)[0]
        is_participle = any(_PARTICIPLE.match(caption, at - size) for size in (2, 3))
        if start and not (is_participle or _REVERSAL.search(rest) or _HALF_A_PAIR.search(start)):
            yield f"{start}."
