"""What beam search and sampling need of a model: its next-token logits, and its vocabulary."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self, TypeAlias

import torch
from torch import Tensor

Step: TypeAlias = Callable[[Tensor, Tensor], Tensor]
"""`step(parents, tokens)` appends `tokens[i]` to row `parents[i]` of the previous call, and returns
each new row's next-token logits. In the first call, `parents` indexes the batch's images, and each
token is the start token. A step holds the state of one search, such as a key-value cache."""


def uncached_step(next_logits: Callable[[Tensor, Tensor], Tensor]) -> Step:
    """Return a `Step`, for one search, from a function that reads the whole caption each time.

    `next_logits(images, tokens)` gets each row's image as an index into the batch, and its tokens
    so far as rows x length, from the start token on. It returns rows x vocabulary size.
    """
    rows: Tensor | None = None  # The first column is the image.

    def step(parents: Tensor, tokens: Tensor) -> Tensor:
        nonlocal rows
        rows = torch.column_stack([parents if rows is None else rows[parents], tokens])
        return next_logits(rows[:, 0], rows[:, 1:].contiguous())

    return step


@dataclass(frozen=True, kw_only=True)
class VocabularyInfo:
    """The start and end tokens of a vocabulary, and two masks over its tokens.

    The search runs on the masks' device, so move them `to` that of the model.
    """

    start: int
    end: int
    banned: Tensor
    """Never generated: the unknown token, padding and the like."""
    is_word: Tensor
    """The token has a letter or a digit. A caption cannot end before it has such a token."""

    @classmethod
    def of(cls, texts: Iterable[str], *, start: int, end: int, banned: Sequence[int] = ()) -> Self:
        """Describe a vocabulary from the text of each of its tokens, empty for a special token."""
        is_word = torch.tensor([any(map(str.isalnum, text)) for text in texts])
        mask = torch.zeros_like(is_word)
        mask[list(banned)] = True
        return cls(start=start, end=end, banned=mask, is_word=is_word)

    def to(self, device: torch.device | str) -> Self:
        """Return a copy whose tensors are on the device."""
        return replace(self, banned=self.banned.to(device), is_word=self.is_word.to(device))
