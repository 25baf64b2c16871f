"""MedImageInsight: Codella et al. 2024, https://arxiv.org/abs/2410.06542.

The image encoder is the DaViT that timm has for Florence-2. The text encoder is like CLIP's, but
without the causal mask. None of the code that comes with the weights is run.
"""

import re
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml
from PIL import Image
from pydantic import AliasPath, BaseModel, Field
from safetensors.torch import load_file
from timm.models.davit import ChannelBlock, DaVit, SpatialBlock
from torch import Tensor, nn

from clefkit.api import ImageFile
from clefkit_plugins.metrics.clip_network import DualEncoder
from clefkit_plugins.metrics.device import move_to_device
from clefkit_plugins.metrics.model_files import fingerprint, loading

_IMAGE = "IMAGE_ENCODER.SPEC"
_FIXED = {
    "IMAGE_ENCODER.NAME": "davit_v1",
    f"{_IMAGE}.PATCH_SIZE": [7, 3, 3, 3],
    f"{_IMAGE}.PATCH_STRIDE": [4, 2, 2, 2],
    f"{_IMAGE}.PATCH_PADDING": [3, 1, 1, 1],
    f"{_IMAGE}.PATCH_PRENORM": [False, True, True, True],
    f"{_IMAGE}.DYNAMIC_SCALE": True,
    f"{_IMAGE}.STANDPARAM": True,
    "LANG_ENCODER.TOKENIZER": "clip",
    "LANG_ENCODER.AUTOGRESSIVE": False,
    "AUG.INTERPOLATION": "bicubic",
    "TEST.CENTER_CROP": False,
}
"""The published settings that the network hard-codes."""

_RENAMES = {
    r"^image_encoder\.convs\.0\.proj": "image.stem.conv",
    r"^image_encoder\.convs\.0\.norm": "image.stem.norm",
    r"^image_encoder\.convs\.(\d+)\.proj": r"image.stages.\1.downsample.conv",
    r"^image_encoder\.convs\.(\d+)\.norm": r"image.stages.\1.downsample.norm",
    r"^image_encoder\.blocks\.(\d+)": r"image.stages.\1.blocks",
    r"^image_encoder\.norms": "image.head.norm",
    r"\.conv(\d)\.fn\.dw": r".cpe\1.proj",
    r"\.(window|channel)_attn\.norm": ".norm1",
    r"\.(window|channel)_attn\.fn": ".attn",
    r"\.ffn\.norm": ".norm2",
    r"\.ffn\.fn\.net": ".mlp",
    r"^lang_encoder\.resblocks\.(\d+)\.attn": r"text.layers.\1.self_attn",
    r"^lang_encoder\.resblocks\.(\d+)\.ln_": r"text.layers.\1.norm",
    r"^lang_encoder\.resblocks\.(\d+)\.mlp\.c_fc": r"text.layers.\1.linear1",
    r"^lang_encoder\.resblocks\.(\d+)\.mlp\.c_proj": r"text.layers.\1.linear2",
    r"^lang_encoder": "text",
}


def _field(path: str) -> Any:
    return Field(validation_alias=AliasPath(*path.split(".")))


class _Sizes(BaseModel):
    """The sizes in the published configuration."""

    image_size: tuple[int, int] = _field("IMAGE_ENCODER.IMAGE_SIZE")
    mean: tuple[float, float, float] = _field("IMAGE_ENCODER.IMAGE_MEAN")
    std: tuple[float, float, float] = _field("IMAGE_ENCODER.IMAGE_STD")
    depths: tuple[int, ...] = _field(f"{_IMAGE}.DEPTHS")
    widths: tuple[int, ...] = _field(f"{_IMAGE}.DIM_EMBED")
    heads: tuple[int, ...] = _field(f"{_IMAGE}.NUM_HEADS")
    groups: tuple[int, ...] = _field(f"{_IMAGE}.NUM_GROUPS")
    window: int = _field(f"{_IMAGE}.WINDOW_SIZE")
    drop_rate: float = _field(f"{_IMAGE}.DROP_PATH_RATE")
    max_tokens: int = _field("LANG_ENCODER.CONTEXT_LENGTH")
    text_width: int = _field("LANG_ENCODER.WIDTH")
    text_heads: int = _field("LANG_ENCODER.HEADS")
    text_layers: int = _field("LANG_ENCODER.LAYERS")
    projection: int = _field("UNICL_MODEL.DIM_PROJECTION")


def _read_sizes(file: Path) -> _Sizes:
    config = yaml.safe_load(file.read_bytes())
    sizes = _Sizes.model_validate(config)
    for path, expected in (_FIXED | {f"{_IMAGE}.NUM_GROUPS": list(sizes.heads)}).items():
        *sections, key = path.split(".")
        section = config
        for name in sections:
            section = section.get(name, {})
        if section.get(key, expected) != expected:
            raise ValueError(f"{path} in {file.name} must be {expected}")
    return sizes


def _rename(key: str) -> str:
    """Return the name that timm's or torch's layers give to a published tensor."""
    for pattern, replacement in _RENAMES.items():
        key = re.sub(pattern, replacement, key)
    return key


class MedImageInsight(DualEncoder):
    image_batch = 8

    def __init__(
        self, *, config: Path, tokenizer: Path, weights: Path, stochastic_depth: bool
    ) -> None:
        with loading(f"{config.parent} holds no usable MedImageInsight model"):
            sizes = _read_sizes(config)
            self._network = _load(sizes, weights)
            super().__init__(
                tokenizer=tokenizer,
                vocab_size=self._network.text.token_embedding.num_embeddings,
                max_tokens=sizes.max_tokens,
                mean=sizes.mean,
                std=sizes.std,
            )
        move_to_device(self._network)
        self._size = sizes.image_size
        self._drops = _add_drops(self._network.image, sizes.drop_rate) if stochastic_depth else []
        self.fingerprint = f"{fingerprint([config, weights])} {stochastic_depth=}"

    def _to_square(self, image: Image.Image) -> Image.Image:
        return image.resize(self._size, Image.Resampling.BICUBIC)

    def _encode_images(self, pixels: Tensor, images: Sequence[ImageFile]) -> Tensor:
        # Seeded by the image, so that a value depends on neither the batch, the order nor the run.
        seeds = [zlib.crc32(image.digest.encode()) for image in images]
        draws = np.stack([np.random.default_rng(seed).random(len(self._drops)) for seed in seeds])
        for drop, column in zip(self._drops, draws.T, strict=True):
            drop.kept = torch.from_numpy(column >= drop.rate).to(self._device)
        features: Tensor = self._network.image(pixels)
        return features @ self._network.image_projection

    def _encode_texts(self, ids: Tensor, mask: Tensor) -> Tensor:
        features: Tensor = self._network.text(ids, mask)
        return features @ self._network.lang_projection


class _TextEncoder(nn.Module):
    def __init__(self, sizes: _Sizes, vocab_size: int) -> None:
        super().__init__()
        width, epsilon = sizes.text_width, 1e-12
        self.token_embedding = nn.Embedding(vocab_size, width)
        self.positional_embedding = nn.Parameter(torch.empty(sizes.max_tokens, width))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                width,
                sizes.text_heads,
                dim_feedforward=4 * width,
                activation=lambda hidden: hidden * torch.sigmoid(1.702 * hidden),
                layer_norm_eps=epsilon,
                batch_first=True,
                norm_first=True,
            )
            for _ in range(sizes.text_layers)
        )
        self.ln_final = nn.LayerNorm(width, eps=epsilon)

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        hidden = self.token_embedding(ids) + self.positional_embedding[: ids.shape[1]]
        for layer in self.layers:
            hidden = layer(hidden, src_key_padding_mask=mask == 0)
        # Pool at the first end-of-text token, which has the highest ID.
        pooled: Tensor = self.ln_final(hidden[range(len(ids)), ids.argmax(dim=1)])
        return pooled


class _Network(nn.Module):
    def __init__(self, sizes: _Sizes, vocab_size: int) -> None:
        super().__init__()
        self.image = DaVit(
            depths=sizes.depths,
            embed_dims=sizes.widths,
            num_heads=sizes.heads,
            window_size=sizes.window,
            down_kernel_size=3,
            channel_attn_v2=True,
            named_blocks=True,
            num_classes=0,
        )
        self.text = _TextEncoder(sizes, vocab_size)
        self.image_projection = nn.Parameter(torch.empty(sizes.widths[-1], sizes.projection))
        self.lang_projection = nn.Parameter(torch.empty(sizes.text_width, sizes.projection))


def _load(sizes: _Sizes, weights: Path) -> _Network:
    tensors = {_rename(key): tensor.float() for key, tensor in load_file(weights).items()}
    with torch.device("meta"):  # No memory for weights that are about to be replaced.
        network = _Network(sizes, len(tensors.get("text.token_embedding.weight", [0])))
    if missing := network.load_state_dict(tensors, strict=False, assign=True).missing_keys:
        raise ValueError(f"{len(missing)} tensors are missing, such as {min(missing)}")
    return network.eval()


class _DropPath(nn.Module):
    """Stochastic depth on one residual branch. The caller says which images keep the branch."""

    kept: Tensor

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate

    def forward(self, branch: Tensor) -> Tensor:
        return branch * (self.kept.view(-1, 1, 1) / (1 - self.rate))


def _add_drops(encoder: nn.Module, last_rate: float) -> list[_DropPath]:
    """Add `_DropPath` to both branches of every block. Rates rise linearly to `last_rate`."""
    blocks = [
        layer for layer in encoder.modules() if isinstance(layer, SpatialBlock | ChannelBlock)
    ]
    drops = []
    for block, rate in zip(blocks, np.linspace(0, last_rate, len(blocks)).tolist(), strict=True):
        for branch in ("drop_path1", "drop_path2"):
            drops.append(_DropPath(rate))
            block.add_module(branch, drops[-1])
    return drops
