"""Splits a caption into sentences. A doubtful boundary is not split, so no text is dropped."""

import re
from itertools import pairwise

_CLOSERS = r"[)\]\"'\u2019\u201d]*"
_ENDING = re.compile(rf"[.!?]{_CLOSERS}$")
# In capitals, CF, CA, ST, RT and the like are medical terms, which do end sentences.
_NEVER_LAST = re.compile(r"\W*((?i:figs?|e\.g|i\.e|vs|approx)|[Cc][fa]|[Dd]r|[SsLlRr]t)\.")
_ABBREVIATION = re.compile(r"\W*([^\W\d]|(\w\.)+[^\W\d]|al|etc|no|[cm]m)\.", re.IGNORECASE)
_LABEL = re.compile(r"(fig|figure|case|patient)?\W*\d*[a-z]?\W*", re.IGNORECASE)


def split_sentences(caption: str) -> list[str]:
    """Split at the spaces between sentences. A label such as `Figure 2.` joins the next one."""
    words = caption.split()
    cased = caption != caption.lower()
    sentences: list[str] = []
    start = 0
    for end, (word, following) in enumerate(pairwise(words), start=1):
        if _is_boundary(word, following, cased):
            sentence = " ".join(words[start:end])
            if not _LABEL.fullmatch(sentence):
                sentences.append(sentence)
                start = end
    return [*sentences, " ".join(words[start:])] if words else []


def is_finished(sentence: str) -> bool:
    """Say whether the text ends a sentence, and not with an abbreviation such as `e.g.`"""
    return bool(_ENDING.search(sentence)) and not _NEVER_LAST.fullmatch(sentence.split()[-1])


def _is_boundary(word: str, following: str, cased: bool) -> bool:
    if not is_finished(word):
        return False
    if _ABBREVIATION.fullmatch(word):
        return following[0].isupper()
    # In a caption that has capitals, a lower-case word after a stop marks an unlisted abbreviation.
    return not (cased and following.islower() and following[0].isalpha())
