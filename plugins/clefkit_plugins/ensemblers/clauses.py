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
# These cannot stand without what follows: `a mass extending`, `between the aorta`.
_UNFINISHED = re.compile(
    r"(?:ing|ed)\|(?! of | \(|\W\W| show)|\b(?:between|both)\b(?!.* and .*\|).*\|"
)
_SENTENCE_END = re.compile(r"[.;](?: |$)")
_CACHED = 65_536


class Clauses:
    """Offers the well-formed among some captions and their beginnings."""

    def __init__(self, corpus: Iterable[str]) -> None:
        self._grammar = Grammar(corpus)
        # Neighbours' captions, and common openings, recur from image to image.
        self._fault = lru_cache(maxsize=_CACHED)(self._grammar.fault)

    def candidates(self, captions: Sequence[str]) -> list[str]:
        """Return the captions, then their cuts. If all are ill-formed, return the captions."""
        texts = dict.fromkeys([*captions, *(cut for text in captions for cut in cuts(text))])
        return [text for text in texts if not self._fault(text)] or list(captions)


def cuts(caption: str) -> Iterator[str]:
    """Yield each beginning of a caption that ends at a boundary, with a full stop.

    A sentence's subject is not cut from its verb, so no cut asserts what its caption denied.
    """
    for boundary in _BOUNDARY.finditer(caption):
        start, rest = caption[: boundary.start()], caption[boundary.start() :]
        verb = _REVERSAL.search(_SENTENCE_END.split(rest, maxsplit=1)[0])
        if start.strip() and not verb and not _UNFINISHED.search(f"{start}|{rest}"):
            yield f"{start.rstrip(' .,;:')}."
