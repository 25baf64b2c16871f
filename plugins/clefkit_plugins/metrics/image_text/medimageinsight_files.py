"""Reads MedImageInsight's configuration, and renames its tensors for timm's and torch's layers."""

import re
from pathlib import Path
from typing import Any

import yaml
from pydantic import AliasPath, BaseModel, Field
from safetensors.torch import load_file
from torch import Tensor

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


class Sizes(BaseModel):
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


def read_sizes(file: Path) -> Sizes:
    config = yaml.safe_load(file.read_bytes())
    sizes = Sizes.model_validate(config)
    for path, expected in (_FIXED | {f"{_IMAGE}.NUM_GROUPS": list(sizes.heads)}).items():
        *sections, key = path.split(".")
        section = config
        for name in sections:
            section = section.get(name, {})
        if section.get(key, expected) != expected:
            raise ValueError(f"{path} in {file.name} must be {expected}")
    return sizes


def read_weights(file: Path) -> dict[str, Tensor]:
    return {_rename(key): tensor.float() for key, tensor in load_file(file).items()}


def _rename(key: str) -> str:
    for pattern, replacement in _RENAMES.items():
        key = re.sub(pattern, replacement, key)
    return key
