"""Models that embed images and texts in one space: their base class, and CLIP itself."""

import html
import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, ClassVar

import ftfy
import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torch.nn import functional
from transformers import AutoConfig, CLIPConfig, CLIPModel, CLIPTokenizer
from transformers.utils.constants import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

from clefkit.api import ImageFile, UnavailableError
from clefkit.nn import best_device, from_pretrained, quiet_transformers
from clefkit_plugins.metrics.device import inference, move_to_device
from clefkit_plugins.metrics.model_files import fingerprint, loading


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


class Clip(DualEncoder):
    """CLIP from transformers, with the preprocessing of OpenAI's own package."""

    image_batch = 32

    def __init__(self, folder: Path) -> None:
        with loading(f"{folder} holds no usable CLIP model"), quiet_transformers():
            self._model = _load(folder)
            config = self._model.config
            file = folder / "preprocessor_config.json"
            processor = json.loads(file.read_bytes()) if file.is_file() else {}
            super().__init__(
                tokenizer=folder,
                vocab_size=config.text_config.vocab_size,
                max_tokens=config.text_config.max_position_embeddings,
                mean=processor.get("image_mean", OPENAI_CLIP_MEAN),
                std=processor.get("image_std", OPENAI_CLIP_STD),
            )
        move_to_device(self._model)
        self._side: int = config.vision_config.image_size
        self.fingerprint = fingerprint(folder.iterdir())

    def _fix_text(self, text: str) -> str:
        return html.unescape(html.unescape(super()._fix_text(text)))

    def _to_square(self, image: Image.Image) -> Image.Image:
        # The processor of transformers rounds the crop's corner down, which can shift it a pixel.
        width, height = (self._side * length // min(image.size) for length in image.size)
        left, top = (round((length - self._side) / 2) for length in (width, height))
        scaled = image.resize((width, height), Image.Resampling.BICUBIC)
        return scaled.crop((left, top, left + self._side, top + self._side))

    def _encode_images(self, pixels: Tensor, images: Sequence[ImageFile]) -> Tensor:
        pooled = self._model.vision_model(pixel_values=pixels).pooler_output
        vectors: Tensor = self._model.visual_projection(pooled)
        return vectors

    def _encode_texts(self, ids: Tensor, mask: Tensor) -> Tensor:
        pooled = self._model.text_model(input_ids=ids, attention_mask=mask).pooler_output
        vectors: Tensor = self._model.text_projection(pooled)
        return vectors


def _load(folder: Path) -> Any:
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if not isinstance(config, CLIPConfig):
        raise ValueError(f"its type is '{config.model_type}'")
    model, report = from_pretrained(
        CLIPModel, folder, config=config, dtype=torch.float32, weights_only=True
    )
    if missing := report["missing_keys"]:
        raise ValueError(f"{len(missing)} tensors are missing, such as {min(missing)}")
    return model.eval()
