"""Models that embed images and texts in one space: their base class, CLIP and SigLIP."""

import html
import json
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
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
from transformers import AutoConfig, AutoModel, AutoTokenizer, CLIPTokenizer
from transformers.utils.constants import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

from clefkit.api import ImageFile, UnavailableError
from clefkit.nn import (
    best_device,
    from_pretrained,
    metric_dtype,
    quiet_transformers,
    refuse_missing,
)
from clefkit_plugins.metrics.device import inference, move_to_device
from clefkit_plugins.metrics.model_files import fingerprint, loading

# 300 MB and 60 MB, at 768 dimensions.
_IMAGES_IN_MEMORY, _TEXTS_IN_MEMORY = 100_000, 20_000


class RecentVectors:
    """The embeddings last used, for a judge's many small calls. Each precision has its own."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._kept: OrderedDict[tuple[torch.dtype, str], NDArray[np.float32]] = OrderedDict()

    def read(self, items: Iterable[str]) -> dict[str, NDArray[np.float32]]:
        dtype = metric_dtype()
        return {item: self._kept[dtype, item] for item in items if (dtype, item) in self._kept}

    def keep(self, vectors: Mapping[str, NDArray[np.float32]]) -> None:
        dtype = metric_dtype()
        for item, vector in vectors.items():
            self._kept[dtype, item] = vector.copy()  # A view would keep its whole batch.
            self._kept.move_to_end((dtype, item))
            if len(self._kept) > self._limit:
                self._kept.popitem(last=False)


class DualEncoder(ABC):
    """Turns a batch of images or texts into embeddings of unit length."""

    image_batch: ClassVar[int] = 32
    tokenizer_class: ClassVar[Any] = CLIPTokenizer
    padding: ClassVar[str] = "longest"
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
        self.recent_images = RecentVectors(_IMAGES_IN_MEMORY)
        self.recent_texts = RecentVectors(_TEXTS_IN_MEMORY)
        self._mean, self._std = torch.tensor([mean, std], device=self._device).view(2, 3, 1, 1)
        self._tokenizer = self.tokenizer_class.from_pretrained(
            tokenizer, local_files_only=True, trust_remote_code=False
        )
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
            padding=self.padding,
            return_attention_mask=True,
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


class _FromTransformers(DualEncoder):
    """A model in the format of transformers."""

    statistics: ClassVar[tuple[Sequence[float], Sequence[float]]]
    """The pixels' mean and standard deviation, for a folder that does not state them."""

    def __init__(self, folder: Path) -> None:
        self._model, report = from_pretrained(
            AutoModel, folder, dtype=torch.float32, weights_only=True
        )
        refuse_missing(report["missing_keys"])
        config = self._model.config
        file = folder / "preprocessor_config.json"
        self._processor = json.loads(file.read_bytes()) if file.is_file() else {}
        super().__init__(
            tokenizer=folder,
            vocab_size=config.text_config.vocab_size,
            max_tokens=config.text_config.max_position_embeddings,
            mean=self._processor.get("image_mean", self.statistics[0]),
            std=self._processor.get("image_std", self.statistics[1]),
        )
        move_to_device(self._model)
        self._side: int = config.vision_config.image_size
        self.fingerprint = fingerprint(folder.iterdir())


class Clip(_FromTransformers):
    """CLIP, with the preprocessing of OpenAI's own package."""

    statistics = OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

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


class Siglip(_FromTransformers):
    """SigLIP, and SigLIP2 at a fixed resolution."""

    statistics = [0.5] * 3, [0.5] * 3
    tokenizer_class = AutoTokenizer
    # It pools the last position, and was trained on texts padded to full length, with no mask.
    padding = "max_length"

    def _fix_text(self, text: str) -> str:
        return text

    def _to_square(self, image: Image.Image) -> Image.Image:
        resample = self._processor.get("resample", Image.Resampling.BICUBIC)
        return image.resize((self._side, self._side), resample)

    def _encode_images(self, pixels: Tensor, images: Sequence[ImageFile]) -> Tensor:
        vectors: Tensor = self._model.vision_model(pixel_values=pixels).pooler_output
        return vectors

    def _encode_texts(self, ids: Tensor, mask: Tensor) -> Tensor:
        vectors: Tensor = self._model.text_model(input_ids=ids).pooler_output
        return vectors


def load_dual_encoder(folder: Path) -> DualEncoder:
    """Load the CLIP or SigLIP model in a folder."""
    with loading(f"{folder} holds no usable CLIP or SigLIP model"), quiet_transformers():
        kind = AutoConfig.from_pretrained(folder, trust_remote_code=False).model_type
        if kind not in ("clip", "siglip"):
            raise ValueError(f"its type is '{kind}'")
        return Clip(folder) if kind == "clip" else Siglip(folder)
