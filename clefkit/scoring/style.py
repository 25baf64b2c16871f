"""Length, diversity and grammar of captions, which show up a system that games a metric."""

import re
from collections.abc import Iterable

from clefkit.api import Grammar

WORD = re.compile(r"\w+")
GOLD_ROW = "(gold captions)"
_HEADINGS = {
    "mean_words": "mean words",
    "distinct": "distinct captions",
    "repeated_words": "repeated words",
    "ill_formed": "ill-formed",
}
# The same characters 8 or more times in a row. Not words, as a model may leave out the spaces.
_REPETITION = re.compile(r"(.{1,40}?)\1{7,}")


def words(caption: object) -> list[str]:
    return WORD.findall(str(caption).lower())


def is_repetition(caption: str) -> bool:
    """Say whether most of a caption is one token or phrase, again and again."""
    text = "".join(caption.lower().split())
    return 2 * sum(len(match[0]) for match in _REPETITION.finditer(text)) > len(text)


def measure_style(captions: Iterable[object], grammar: Grammar) -> dict[str, float]:
    """Return the figures of `_HEADINGS`. A word is repeated if its caption has it earlier too.

    Captions are distinct if they differ in more than case and punctuation. `--json` and
    `scores.json` give the figures as each stage's `style`, and as `reference_style`.
    """
    written = list(map(str, captions))
    texts = [tuple(words(caption)) for caption in written]
    total = sum(map(len, texts))
    return {
        "mean_words": total / len(texts),
        "distinct": len(set(texts)) / len(texts),
        "repeated_words": (total - sum(len(set(text)) for text in texts)) / max(total, 1),
        "ill_formed": sum(grammar.fault(text) is not None for text in written) / len(texts),
    }


def style_headings(style: dict[str, float]) -> list[str]:
    """Return the headings of the figures that `style` has."""
    return [heading for name, heading in _HEADINGS.items() if name in style]


def style_cells(style: dict[str, float]) -> list[str]:
    """Return the figures as text, in the order of `style_headings`."""
    shown = (name for name in _HEADINGS if name in style)
    return [format(style[name], ".1f" if name == "mean_words" else ".1%") for name in shown]
