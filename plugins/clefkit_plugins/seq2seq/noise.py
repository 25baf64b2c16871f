"""The five noises of BART's pre-training: Lewis et al., 2020, section 2.2."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from numpy.random import Generator

from clefkit_plugins.text.sentences import split_sentences

T = TypeVar("T")

TOKEN_SHARE = 0.15
SPAN_SHARE = 0.3
MEAN_SPAN = 3


def corrupt(
    caption: str, encode: Callable[[str], list[int]], mask: int, chance: Generator
) -> list[int]:
    """Return a caption's tokens under one or more of the noises, each such set being as likely."""
    chosen = int(chance.integers(1, 2**5))
    permutes, rotates, masks_spans, masks, deletes = (chosen >> bit & 1 for bit in range(5))
    if permutes:
        caption = permute_sentences(caption, chance)
    if rotates:
        caption = rotate(caption, chance)
    tokens = encode(caption)
    if masks_spans:
        tokens = mask_spans(tokens, mask, chance)
    if masks:
        tokens = mask_tokens(tokens, mask, chance)
    return delete_tokens(tokens, chance) if deletes else tokens


def mask_tokens(tokens: Sequence[T], mask: T, chance: Generator) -> list[T]:
    return [mask if chance.random() < TOKEN_SHARE else token for token in tokens]


def delete_tokens(tokens: Sequence[T], chance: Generator) -> list[T]:
    return [token for token in tokens if chance.random() >= TOKEN_SHARE] or list(tokens)


def mask_spans(tokens: Sequence[T], mask: T, chance: Generator) -> list[T]:
    """Put one mask for each of some spans of Poisson lengths. A span of none inserts a mask."""
    left = round(SPAN_SHARE * len(tokens))
    spans = []
    while left:
        spans.append(min(left, int(chance.poisson(MEAN_SPAN))))
        left -= spans[-1]
    # Shuffling the spans among the tokens that stay places them at random, with no overlap.
    parts: list[int | None] = [*spans, *[None] * (len(tokens) - sum(spans))]
    noisy, at = [], 0
    for span in (parts[index] for index in chance.permutation(len(parts))):
        noisy.append(tokens[at] if span is None else mask)
        at += 1 if span is None else span
    return noisy


def permute_sentences(caption: str, chance: Generator) -> str:
    sentences = split_sentences(caption)
    return " ".join(sentences[at] for at in chance.permutation(len(sentences)))


def rotate(caption: str, chance: Generator) -> str:
    """Start at another word, and put those before it at the end."""
    words = caption.split()
    start = int(chance.integers(1, len(words))) if len(words) > 1 else 0
    return " ".join(words[start:] + words[:start])
