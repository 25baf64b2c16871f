"""Finds ill-formed captions, such as `image of the showing a mass in the`, with no model."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import groupby

# English words that need another after them. The verbs are those that join the halves of a caption.
_LEADING_TEXT = """
    a an the its their and or but of in on at to from with without by for into onto within between
    during through as than that which is are was were has have had be been
    show shows showed showing demonstrate demonstrates demonstrated demonstrating reveal reveals
    revealed revealing depicts depicting indicates indicating involving
"""
_LEADING = frozenset(_LEADING_TEXT.split())
# These end a passive sentence, as in `A mass is demonstrated`.
_MAY_END = frozenset(["demonstrated", "revealed"])
FUNCTION_WORDS = _LEADING | {"this", "these", "there", "it", "no", "not", "after", "also", "both"}
_LONGEST_SEQUENCE = 3
# Any other word dangles if the training captions have it this often, and it seldom ends a sentence.
_COMMON, _SELDOM = 50, 0.025
_IN_BRACKETS = re.compile(r"\([^()]*\)")
# A hyphen or a slash joins words, so `T2-in-phase` and `and/or` hold no function word.
_TOKEN = re.compile(r"\w+(?:[-/'\u2019]\w+)*|[^\w\s]")
# Labels and abbreviations that look like function words: `panel A`, `(a)`, `severe AS`.
_LABEL = re.compile(r"(?<=[\w,(] )A\b|\b[aA](?=\))|\b[A-Z]{2,}\b")


class Grammar:
    """Judges captions by the training captions' sequences of function words, and their endings."""

    def __init__(self, training: Iterable[str]) -> None:
        self._known: set[tuple[str, ...]] = set()
        # Words and trigrams: how often each occurs, and how often before a full stop.
        self._anywhere: Counter[tuple[str, ...]] = Counter()
        self._last: Counter[tuple[str, ...]] = Counter()
        for caption in training:
            self._known.update(_sequences(_tokens(caption)))
            tokens = (*_tokens(_IN_BRACKETS.sub(" ", caption)), ".")
            for at in range(3, len(tokens)):
                endings = (tokens[at - 1 : at], tokens[at - 3 : at])
                self._anywhere.update(endings)
                if tokens[at] == ".":
                    self._last.update(endings)

    def fault(self, caption: str) -> str | None:
        """Say what makes a caption ill-formed, or return None."""
        tokens = _tokens(caption)
        last = next((token for token in reversed(tokens) if token[0].isalnum()), "")
        if last in _LEADING - _MAY_END:
            return f"it ends in '{last}'"
        if unseen := next(
            (words for words in _sequences(tokens) if words not in self._known), None
        ):
            return f"no training caption has '{' '.join(unseen)}'"
        if caption.rfind("(") > caption.rfind(")"):
            return "it leaves a bracket open"
        ending = tuple(_tokens(_IN_BRACKETS.sub(" ", caption).rstrip(". ")))[-3:]
        return f"it ends in '{ending[-1]}'" if self._dangles(ending) else None

    def _dangles(self, trigram: tuple[str, ...]) -> bool:
        """The trigram spares `on the left`, although `left` itself is seldom last."""
        word = trigram[-1:]
        return self._anywhere[word] >= _COMMON and all(
            self._last[ending] <= _SELDOM * self._anywhere[ending] for ending in (word, trigram)
        )


def _tokens(caption: str) -> list[str]:
    return _TOKEN.findall(_LABEL.sub("label", caption).lower())


def _sequences(tokens: list[str]) -> Iterator[tuple[str, ...]]:
    """Yield every two or three function words in a row. Punctuation ends a sequence."""
    for is_function_word, group in groupby(tokens, FUNCTION_WORDS.__contains__):
        run = tuple(group) if is_function_word else ()
        for length in range(2, _LONGEST_SEQUENCE + 1):
            yield from (run[at : at + length] for at in range(len(run) - length + 1))
