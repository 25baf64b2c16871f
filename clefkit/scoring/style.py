"""Length and diversity of captions, which show up a system that scores by repeating itself."""

import re
from collections.abc import Iterable

WORD = re.compile(r"\w+")
STYLE_HEADINGS = ("mean words", "distinct captions", "repeated words")
# The same characters 8 or more times in a row. Not words, as a model may leave out the spaces.
_REPETITION = re.compile(r"(.{1,40}?)\1{7,}")


def words(caption: object) -> list[str]:
    return WORD.findall(str(caption).lower())


def is_repetition(caption: str) -> bool:
    """Say whether most of a caption is one token or phrase, again and again."""
    text = "".join(caption.lower().split())
    return 2 * sum(len(match[0]) for match in _REPETITION.finditer(text)) > len(text)


def measure_style(captions: Iterable[object]) -> dict[str, float]:
    """A word counts as repeated if it occurs earlier in the same caption."""
    texts = [tuple(words(caption)) for caption in captions]
    total = sum(map(len, texts))
    return {
        "mean_words": total / len(texts),
        "distinct": len(set(texts)) / len(texts),
        "repeated_words": (total - sum(len(set(text)) for text in texts)) / max(total, 1),
    }


def style_cells(style: dict[str, float]) -> list[str]:
    """Return the figures as text, in the order of `STYLE_HEADINGS`."""
    shares = (f"{style[name]:.1%}" for name in ("distinct", "repeated_words"))
    return [f"{style['mean_words']:.1f}", *shares]
