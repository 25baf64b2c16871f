"""The five noises of BART's pre-training: Lewis et al., 2020, section 2.2."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from numpy.random import Generator

from clefkit.nn.text.sentences import split_sentences

T = TypeVar("T")

TOKEN_RATE = 0.15
SPAN_RATE = 0.3
MEAN_SPAN_LENGTH = 3


def corrupt(
    caption: str, encode: Callable[[str], list[int]], mask: int, rng: Generator
) -> list[int]:
    """Return a caption's tokens after a non-empty subset of the noises, drawn uniformly."""
    chosen = int(rng.integers(1, 2**5))
    permutes, rotates, masks_spans, masks, deletes = (chosen >> bit & 1 for bit in range(5))
    if permutes:
        caption = permute_sentences(caption, rng)
    if rotates:
        caption = rotate(caption, rng)
    tokens = encode(caption)
    if masks_spans:
        tokens = mask_spans(tokens, mask, rng)
    if masks:
        tokens = mask_tokens(tokens, mask, rng)
    return delete_tokens(tokens, rng) if deletes else tokens


def mask_tokens(tokens: Sequence[T], mask: T, rng: Generator) -> list[T]:
    return [mask if rng.random() < TOKEN_RATE else token for token in tokens]


def delete_tokens(tokens: Sequence[T], rng: Generator) -> list[T]:
    return [token for token in tokens if rng.random() >= TOKEN_RATE] or list(tokens)


def mask_spans(tokens: Sequence[T], mask: T, rng: Generator) -> list[T]:
    """Replace random spans of Poisson lengths by one mask each. Length 0 inserts a mask."""
    remaining = round(SPAN_RATE * len(tokens))
    spans = []
    while remaining:
        spans.append(min(remaining, int(rng.poisson(MEAN_SPAN_LENGTH))))
        remaining -= spans[-1]
    # Shuffling the spans among the tokens that stay places them at random, with no overlap.
    parts: list[int | None] = [*spans, *[None] * (len(tokens) - sum(spans))]
    noisy, position = [], 0
    for span in (parts[index] for index in rng.permutation(len(parts))):
        noisy.append(tokens[position] if span is None else mask)
        position += 1 if span is None else span
    return noisy


def permute_sentences(caption: str, rng: Generator) -> str:
    sentences = split_sentences(caption)
    return " ".join(sentences[at] for at in rng.permutation(len(sentences)))


def rotate(caption: str, rng: Generator) -> str:
    """Start at a random later word, and move the words before it to the end."""
    words = caption.split()
    start = int(rng.integers(1, len(words))) if len(words) > 1 else 0
    return " ".join(words[start:] + words[:start])
