"""The check of `well_formed:former=true`.

The migrations give that option to runs before format 3, whose `consensus` and `retrieval` score
with it when they predict. So none of this may change.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

_LEADING_TEXT = """
    a an the its their and or but of in on at to from with without by for into onto within between
    during through as than that which is are was were has have had be been
    show shows showed showing demonstrate demonstrates demonstrating reveal reveals
    revealing depicts depicting indicates indicating involving
"""
_OTHER_TEXT = "demonstrated revealed this these there it no not after also both"
_LEADING = frozenset(_LEADING_TEXT.split())
_FUNCTION_WORDS = _LEADING.union(_OTHER_TEXT.split())
_IN_BRACKETS = re.compile(r"\([^()]*\)")
_TOKEN = re.compile(r"\w+(?:[-/'\u2019]\w+)*|[^\w\s]")
_LABEL = re.compile(r"(?<=[\w,(] )A\b|\b[aA](?=\))|\b[A-Z]{2,}\b")
_COMMON, _SELDOM = 50, 0.025

_Words = tuple[str, ...]


def former_grammar(training: Iterable[str]) -> Callable[[str], bool]:
    """Return a function that says whether a caption counted as ill-formed."""
    known: set[_Words] = set()
    anywhere: Counter[_Words] = Counter()
    last: Counter[_Words] = Counter()
    for caption in training:
        known.update(_sequences(_tokens(caption)))
        tokens = (*_tokens(_IN_BRACKETS.sub(" ", caption)), ".")
        for at in range(3, len(tokens)):
            endings = (tokens[at - 1 : at], tokens[at - 3 : at])
            anywhere.update(endings)
            last.update(endings if tokens[at] == "." else ())

    def is_ill_formed(caption: str) -> bool:
        tokens = _tokens(caption)
        trigram = _tokens(_IN_BRACKETS.sub(" ", caption).rstrip(". "))[-3:]
        is_seldom_last = all(
            last[end] <= _SELDOM * anywhere[end] for end in (trigram[-1:], trigram)
        )
        return (
            next((token for token in reversed(tokens) if token[0].isalnum()), "") in _LEADING
            or not known.issuperset(_sequences(tokens))
            or caption.rfind("(") > caption.rfind(")")
            or (anywhere[trigram[-1:]] >= _COMMON and is_seldom_last)
        )

    return is_ill_formed


def _tokens(caption: str) -> _Words:
    return tuple(_TOKEN.findall(_LABEL.sub("label", caption).lower()))


def _sequences(tokens: _Words) -> Iterator[_Words]:
    """Yield every two or three function words in a row."""
    runs = (tokens[at : at + size] for size in (2, 3) for at in range(len(tokens) - size + 1))
    return filter(_FUNCTION_WORDS.issuperset, runs)
