"""The frame of a model that embeds images and texts in one space, with CLIP's tokenizer."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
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

from clefkit.api import ImageFile, UnavailableError, brief_cause
from clefkit.nn import best_device


class DualEncoder(ABC):
    """Turns one batch of images or texts into unit vectors."""

    image_batch: ClassVar[int]
    identity: str
    """Changes whenever the vector of an image may."""

    def __init__(
        self,
        *,
        tokenizer: Path,
        vocabulary: int,
        context: int,
        mean: Sequence[float],
        std: Sequence[float],
    ) -> None:
        self._device = best_device()
        self._context = context
        self._mean, self._std = torch.tensor([mean, std], device=self._device).view(2, 3, 1, 1)
        self._tokenizer = CLIPTokenizer.from_pretrained(tokenizer, local_files_only=True)
        # Without its files, the tokenizer still loads, and reads every word as unknown.
        if self._tokenizer.vocab_size != vocabulary:
            raise ValueError(f"it lacks a tokenizer of {vocabulary:,} tokens")

    @torch.inference_mode()
    def embed_images(self, images: Sequence[ImageFile]) -> NDArray[np.float32]:
        with ThreadPoolExecutor(8) as decoders:
            squares = np.stack(list(decoders.map(self._decode, images)))
        pixels = torch.from_numpy(squares).to(self._device).permute(0, 3, 1, 2) / 255
        return _unit(self._encode_images((pixels - self._mean) / self._std, images))

    @torch.inference_mode()
    def embed_texts(self, texts: Sequence[str]) -> NDArray[np.float32]:
        tokens = self._tokenizer(
            [" ".join(self._repair(text).lower().split()) for text in texts],
            padding=True,
            truncation=True,
            max_length=self._context,
            return_tensors="pt",
        ).to(self._device)
        return _unit(self._encode_texts(tokens["input_ids"], tokens["attention_mask"]))

    def _repair(self, text: str) -> str:
        # The tokenizer did this itself before transformers 5. Among much else, it uncurls quotes.
        return ftfy.fix_text(text)

    def _decode(self, image: ImageFile) -> NDArray[np.uint8]:
        try:
            decoded = image.open()
        except OSError as error:
            raise UnavailableError(
                f"{image.path} cannot be decoded ({error}). Replace it with a sound copy."
            ) from error
        return np.asarray(self._to_square(decoded))

    @abstractmethod
    def _to_square(self, image: Image.Image) -> Image.Image: ...

    @abstractmethod
    def _encode_images(self, pixels: Tensor, images: Sequence[ImageFile]) -> Tensor: ...

    @abstractmethod
    def _encode_texts(self, ids: Tensor, mask: Tensor) -> Tensor: ...


def stamp(files: Iterable[Path]) -> str:
    """Identify a model's files without reading gigabytes."""
    found = {str(file.resolve()): file.stat() for file in sorted(files) if file.is_file()}
    return repr(
        [(name, one.st_size, one.st_mtime_ns, one.st_ctime_ns) for name, one in found.items()]
    )


@contextmanager
def loading(model: str, folder: Path) -> Iterator[None]:
    """Report any fault in a model's files as the user's to mend."""
    try:
        yield
    except Exception as error:  # Each file format's library raises its own kinds.
        cause = brief_cause(error)
        raise UnavailableError(
            f"{folder} holds no usable {model} model: {cause}. Give a complete copy as "
            "model=FOLDER; in a git clone, run `git lfs pull` first."
        ) from error


def _unit(vectors: Tensor) -> NDArray[np.float32]:
    return functional.normalize(vectors, dim=1).cpu().numpy()
