"""Reads MedImageInsight: Codella et al. 2024, https://arxiv.org/abs/2410.06542.

The image encoder is the DaViT that timm has for Florence-2. None of the code that comes with the
weights is run.
"""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import torch
import yaml
from pydantic import AliasPath, BaseModel, Field
from torch import Tensor, nn
from torch.nn import functional

from clefkit.api import Weights
from clefkit.nn.backbones.state_dicts import find_state_dict, refuse_unused
from clefkit.nn.weights import fetching_description, refuse_missing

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
"""The published settings that the networks hard-code."""

_RENAMES = {
    r"\bimage_encoder\.convs\.0\.proj": "trunk.stem.conv",
    r"\bimage_encoder\.convs\.0\.norm": "trunk.stem.norm",
    r"\bimage_encoder\.convs\.(\d+)\.proj": r"trunk.stages.\1.downsample.conv",
    r"\bimage_encoder\.convs\.(\d+)\.norm": r"trunk.stages.\1.downsample.norm",
    r"\bimage_encoder\.blocks\.(\d+)": r"trunk.stages.\1.blocks",
    r"\bimage_encoder\.norms": "trunk.head.norm",
    r"\.conv(\d)\.fn\.dw": r".cpe\1.proj",
    r"\.(window|channel)_attn\.norm": ".norm1",
    r"\.(window|channel)_attn\.fn": ".attn",
    r"\.ffn\.norm": ".norm2",
    r"\.ffn\.fn\.net": ".mlp",
}


def _field(path: str) -> Any:
    return Field(validation_alias=AliasPath(*path.split(".")))


class MedImageInsightConfig(BaseModel):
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

    @classmethod
    def read(cls, file: Path) -> Self:
        """Read `config.yaml`. Raise `ValueError` if it describes another kind of network."""
        values = yaml.safe_load(file.read_bytes())
        config = cls.model_validate(values)
        for path, expected in (_FIXED | {f"{_IMAGE}.NUM_GROUPS": list(config.heads)}).items():
            *sections, key = path.split(".")
            section = values
            for name in sections:
                section = section.get(name, {})
            if section.get(key, expected) != expected:
                raise ValueError(f"{path} in {file.name} must be {expected}")
        return config

    def arguments(self) -> dict[str, Any]:
        """Return the arguments of `MedImageInsight`."""
        sizes = {"depths", "widths", "heads", "window", "projection"}
        return self.model_dump(mode="json", include=sizes)


class MedImageInsight(nn.Module):
    """The image encoder and its projection, without stochastic depth."""

    REPOSITORY = "lion-ai/MedImageInsights"
    RELEASE = "2024.09.27"
    """The repository's folder that holds the files below."""
    CONFIG = "config.yaml"
    WEIGHTS = "vision_model/medimageinsigt-v1.0.0.pt"
    """The misspelt name is the published one. The file is safetensors, and holds both encoders."""

    def __init__(
        self, depths: list[int], widths: list[int], heads: list[int], window: int, projection: int
    ) -> None:
        from timm.models.davit import DaVit  # Slow to import, and other backbones do not need it.

        super().__init__()
        self.trunk = DaVit(
            depths=tuple(depths),
            embed_dims=tuple(widths),
            num_heads=tuple(heads),
            window_size=window,
            down_kernel_size=3,
            channel_attn_v2=True,
            named_blocks=True,
            num_classes=0,
        )
        self.image_projection = nn.Parameter(0.02 * torch.randn(widths[-1], projection))

    @classmethod
    def release_in(cls, folder: Path) -> Path:
        """Return the folder with the files, given a copy of the repository or of that folder."""
        return folder / cls.RELEASE if (folder / cls.RELEASE).is_dir() else folder

    @classmethod
    def load(cls, config: MedImageInsightConfig, weights: Path) -> Self:
        """Read the image half of a checkpoint, in fp32."""
        with torch.device("meta"):  # No memory for weights that are about to be replaced.
            model = cls(**config.arguments())
        names = model.state_dict().keys()
        found = find_state_dict(weights, names, rename=_rename)
        refuse_missing(names - found.keys())
        refuse_unused(model, found.keys() - names)
        model.load_state_dict({name: found[name].float() for name in names}, assign=True)
        return model.eval()

    def encode(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the feature map, and the embedding of `encode_image` times the root of its width.

        At its published unit length, a head that is trained with this model would barely learn.
        """
        grid = self.trunk.forward_features(pixels)
        projected = self.trunk.forward_head(grid) @ self.image_projection
        return grid, functional.normalize(projected.float()) * projected.shape[1] ** 0.5


def _rename(key: str) -> str:
    """Return the name that timm's layers give to a published tensor."""
    for pattern, replacement in _RENAMES.items():
        key = re.sub(pattern, replacement, key)
    return key


def is_medimageinsight(name: str, weights: Weights) -> bool:
    """Say whether a backbone has its name on the hub, or has weights in its published layout."""
    file = _local_file(weights)
    is_copy = file is not None and file.name == Path(MedImageInsight.WEIGHTS).name and file.exists()
    return is_copy or name.lower() == MedImageInsight.REPOSITORY.lower()


def find_medimageinsight(
    weights: Weights,
) -> tuple[MedImageInsightConfig, Callable[[], MedImageInsight]]:
    """Return the config, and a function that loads the weights.

    What `weights` lacks comes from the hub, as for a file with no config by it.
    """
    from huggingface_hub import hf_hub_download

    model = MedImageInsight

    def from_hub(file: str) -> Path:
        return Path(hf_hub_download(model.REPOSITORY, f"{model.RELEASE}/{file}"))

    local = _local_file(weights)
    beside = local.parent.parent / model.CONFIG if local and local.match(model.WEIGHTS) else None
    with fetching_description(str(weights) if beside else model.REPOSITORY):
        config = MedImageInsightConfig.read(beside or from_hub(model.CONFIG))
    return config, lambda: model.load(config, local or from_hub(model.WEIGHTS))


def _local_file(weights: Weights) -> Path | None:
    if isinstance(weights, Path) and weights.is_dir():
        return MedImageInsight.release_in(weights) / MedImageInsight.WEIGHTS
    return weights if isinstance(weights, Path) else None
