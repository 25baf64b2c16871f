"""The interface of a captioner's text decoder, as training and decoding use it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from torch import Tensor, nn

from clefkit.api import Context
from clefkit.nn import Step, VocabularyInfo


class Decoder(nn.Module, ABC):
    """`memory` is the encoder's output: images x vectors x channels. `shape` is the last two."""

    @classmethod
    def prepare(cls, options: Any, context: Context) -> None:
        """Fetch what `create` needs."""

    @classmethod
    @abstractmethod
    def create(
        cls, options: Any, shape: Sequence[int], captions: Sequence[str], context: Context
    ) -> Self:
        """Return a new decoder, ready to be trained on these captions."""

    @classmethod
    @abstractmethod
    def load(cls, options: Any, shape: Sequence[int], folder: Path) -> Self: ...

    @abstractmethod
    def save(self, folder: Path) -> None: ...

    def adapt(self, captions: Sequence[str]) -> None:
        """Adapt a loaded decoder's vocabulary to the captions on which it will train further."""

    def check_length(self, option: str, tokens: int) -> None:
        """Raise `UsageError` if `option` asks for more tokens than the decoder has positions."""

    @abstractmethod
    def vocabulary_info(self) -> VocabularyInfo: ...

    @abstractmethod
    def embeddings(self) -> Tensor: ...

    @abstractmethod
    def encode(self, text: str) -> list[int]:
        """Return a text's tokens, with no start or end token."""

    @abstractmethod
    def decode(self, tokens: Sequence[int]) -> str:
        """Return readable text, with no special tokens."""

    @abstractmethod
    def forward(self, memory: Tensor, tokens: Tensor) -> Tensor:
        """Return next-token logits at each position. Padding is on the right, so needs no mask."""

    @abstractmethod
    def stepper(self, memory: Tensor) -> Step:
        """Return a function that gives the distributions of `forward`, one token at a time."""
