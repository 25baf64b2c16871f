"""The base of a model that embeds images and texts in one space, with CLIP's tokenizer."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import ClassVar

import ftfy
import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torch.nn import functional
from transformers import CLIPTokenizer

from clefkit.api import ImageFile, UnavailableError
from clefkit.nn import best_device
from clefkit_plugins.metrics.device import inference


class DualEncoder(ABC):
    """Turns a batch of images or texts into embeddings of unit length."""

    image_batch: ClassVar[int]
    fingerprint: str
    """Changes whenever the same image could get another embedding."""

    def __init__(
        self,
        *,
        tokenizer: Path,
        vocab_size: int,
        max_tokens: int,
        mean: Sequence[float],
        std: Sequence[float],
    ) -> None:
        self._device = best_device()
        self._max_tokens = max_tokens
        self._mean, self._std = torch.tensor([mean, std], device=self._device).view(2, 3, 1, 1)
        self._tokenizer = CLIPTokenizer.from_pretrained(tokenizer, local_files_only=True)
        # Without its files, the tokenizer still loads, and reads every word as unknown.
        if self._tokenizer.vocab_size != vocab_size:
            raise ValueError(f"it lacks a tokenizer of {vocab_size:,} tokens")

    @inference()
    def embed_images(self, images: Sequence[ImageFile]) -> NDArray[np.float32]:
        with ThreadPoolExecutor(8) as decoders:
            squares = np.stack(list(decoders.map(self._decode, images)))
        pixels = torch.from_numpy(squares).to(self._device).permute(0, 3, 1, 2) / 255
        return _normalize(self._encode_images((pixels - self._mean) / self._std, images))

    @inference()
    def embed_texts(self, texts: Sequence[str]) -> NDArray[np.float32]:
        tokens = self._tokenizer(
            [" ".join(self._fix_text(text).lower().split()) for text in texts],
            padding=True,
            truncation=True,
            max_length=self._max_tokens,
            return_tensors="pt",
        ).to(self._device)
        return _normalize(self._encode_texts(tokens["input_ids"], tokens["attention_mask"]))

    def _fix_text(self, text: str) -> str:
        # The tokenizer did this itself before transformers 5. It straightens quotes, for one.
        return ftfy.fix_text(text)

    def _decode(self, image: ImageFile) -> NDArray[np.uint8]:
        try:
            decoded = image.open()
        except OSError as error:
            raise UnavailableError(
                f"{image.path} cannot be decoded ({error}). Replace it with an intact copy."
            ) from error
        return np.asarray(self._to_square(decoded))

    @abstractmethod
    def _to_square(self, image: Image.Image) -> Image.Image: ...

    @abstractmethod
    def _encode_images(self, pixels: Tensor, images: Sequence[ImageFile]) -> Tensor: ...

    @abstractmethod
    def _encode_texts(self, ids: Tensor, mask: Tensor) -> Tensor: ...


def _normalize(vectors: Tensor) -> NDArray[np.float32]:
    return functional.normalize(vectors.float(), dim=1).cpu().numpy()
