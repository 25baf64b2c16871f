"""The image tower of an open_clip model, up to its pooling, with the interface of a timm model."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from clefkit.api import UnavailableError, brief_cause
from clefkit.nn.weights import refuse_missing

# A stand-in text tower. open_clip has no public way to build the image tower alone, and
# BiomedCLIP's real text tower would fetch its config from the hub.
_TINY_TEXT = {"width": 2, "heads": 1, "layers": 1, "vocab_size": 2, "context_length": 2}


def import_open_clip() -> Any:
    try:
        import open_clip
    except ImportError as error:
        raise UnavailableError(
            f"An open-clip backbone needs open_clip ({brief_cause(error)}). "
            "It is the extra `open-clip`: pip install open-clip-torch"
        ) from error
    return open_clip


def whole_tower(arguments: Mapping[str, Any]) -> Any:
    """Return open_clip's own image tower, with its pooling and random weights."""
    vision = {**arguments["vision_cfg"], "timm_model_pretrained": False, "patch_dropout": 0.0}
    model = import_open_clip().CLIP(**{**arguments, "vision_cfg": vision}, text_cfg=_TINY_TEXT)
    return model.visual


def build_tower(
    arguments: Mapping[str, Any], image_size: int, weights: Mapping[str, Tensor] | None = None
) -> nn.Module:
    open_clip, tower = import_open_clip(), whole_tower(arguments)
    if weights is not None:
        refuse_missing(tower.load_state_dict(weights, strict=False).missing_keys)
    if not arguments["vision_cfg"].get("timm_model_name"):
        is_vit = isinstance(tower, open_clip.transformer.VisionTransformer)
        return _Transformer(tower, image_size) if is_vit else _ResNet(tower)
    trunk: nn.Module = tower.trunk
    if hasattr(trunk, "set_input_size") and tuple(tower.image_size) != (image_size, image_size):
        tower.trunk.set_input_size(img_size=(image_size, image_size))
    return trunk


class _Transformer(nn.Module):
    num_prefix_tokens = 1

    def __init__(self, tower: Any, image_size: int) -> None:
        from timm.layers import resample_abs_pos_embed

        super().__init__()
        self.tower = tower
        tower.proj = None
        grid = [image_size // side for side in tower.patch_size]
        embedding = tower.positional_embedding.detach()[None]
        resampled = resample_abs_pos_embed(embedding, grid, list(tower.grid_size))
        tower.positional_embedding = nn.Parameter(resampled[0].contiguous())

    def forward_features(self, pixels: Tensor) -> Tensor:
        found = self.tower.forward_intermediates(
            pixels,
            indices=1,
            normalize_intermediates=True,
            intermediates_only=True,
            output_fmt="NLC",
            output_extra_tokens=True,
        )
        return torch.cat([*found["image_intermediates_prefix"], *found["image_intermediates"]], 1)


class _ResNet(nn.Module):
    def __init__(self, tower: Any) -> None:
        super().__init__()
        self.tower = tower
        tower.attnpool = None

    def forward_features(self, pixels: Tensor) -> Tensor:
        found = self.tower.forward_intermediates(pixels, indices=1, intermediates_only=True)
        grid: Tensor = found["image_intermediates"][0]
        return grid
