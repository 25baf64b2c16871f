"""What training and search ask of a captioner's text decoder."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from torch import Tensor, nn

from clefkit.api import Context
from clefkit_plugins.generation.search import Step, VocabularyInfo


class Decoder(nn.Module, ABC):
    """Writes from a `memory` of images x vectors x channels. `shape` is that of one image's."""

    @classmethod
    def prepare(cls, options: Any, context: Context) -> None:
        """Fetch what `create` needs."""

    @classmethod
    @abstractmethod
    def create(
        cls, options: Any, shape: Sequence[int], captions: Sequence[str], context: Context
    ) -> Self:
        """Return a decoder that has yet to be trained on these captions."""

    @classmethod
    @abstractmethod
    def load(cls, options: Any, shape: Sequence[int], folder: Path) -> Self: ...

    @abstractmethod
    def save(self, folder: Path) -> None: ...

    def adapt(self, captions: Sequence[str]) -> None:
        """Get ready to be trained further, on these captions."""

    def check_length(self, option: str, tokens: int) -> None:
        """Refuse a caption length that the decoder cannot reach."""

    @abstractmethod
    def symbols(self) -> VocabularyInfo: ...

    @abstractmethod
    def token_vectors(self) -> Tensor: ...

    @abstractmethod
    def encode(self, text: str) -> list[int]:
        """Return a text's tokens, with no start or end symbol."""

    @abstractmethod
    def decode(self, tokens: Sequence[int]) -> str:
        """Return readable text, with no symbols."""

    @abstractmethod
    def forward(self, memory: Tensor, tokens: Tensor) -> Tensor:
        """Return the logits of the token after each. Padding, being last, needs no mask."""

    @abstractmethod
    def stepper(self, memory: Tensor) -> Step:
        """Return a function that gives the same logits, one token at a time."""
