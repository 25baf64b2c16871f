"""CLIP from transformers, with the preprocessing of OpenAI's own package."""

import html
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from transformers import AutoConfig, CLIPConfig, CLIPModel
from transformers.utils.constants import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

from clefkit.api import ImageFile
from clefkit.nn import from_pretrained, quiet_transformers
from clefkit_plugins.metrics.device import move_to_device
from clefkit_plugins.metrics.image_text.dual_encoder import DualEncoder
from clefkit_plugins.metrics.model_files import fingerprint, loading


class Clip(DualEncoder):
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
