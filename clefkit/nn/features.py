"""Pooling, and the pooled features of a frozen backbone, computed once."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from clefkit.api import Context, ImageFile
from clefkit.nn.backbones.backbone import Backbone, FeatureMap
from clefkit.nn.backbones.stand_ins import (
    backbones_in,
    concatenated_widths,
    embeddings_of,
    holds_embeddings,
)
from clefkit.nn.image_cache import image_rows
from clefkit.nn.precision import backbone_precision, choose_precision

PoolingKind = Literal["max", "mean", "gem"]

_GEM_FLOOR = 1e-6
_DEFAULT_POWER = 3.0
_KINDS: tuple[PoolingKind, ...] = ("max", "mean", "gem")
_ROWS_AT_ONCE = 4096
_LEAST_SHARE = 1e-6


class Pooling(nn.Module):
    """Global max, mean or generalised-mean (GeM) pooling. Any class token is prepended."""

    power: Tensor

    def __init__(self, kind: PoolingKind, *, power: float = 3.0, learn_power: bool = False) -> None:
        super().__init__()
        self.kind = kind
        self.power = nn.Parameter(torch.tensor(power), requires_grad=learn_power and kind == "gem")

    def forward(self, features: FeatureMap) -> Tensor:
        grid = features.grid.float()  # Powers overflow in half precision.
        if self.kind == "gem":
            # The floor keeps the gradient finite at zero. Dividing by the peak avoids overflow.
            grid, power = grid.clamp(min=_GEM_FLOOR), self.power.float().clamp(min=1)
            peak = grid.amax(-1, keepdim=True).detach()
            pooled = (grid / peak).pow(power).mean(-1).pow(1 / power) * peak[..., 0]
        else:
            pooled = grid.amax(-1) if self.kind == "max" else grid.mean(-1)
        if features.class_token is None:
            return pooled
        return torch.cat([features.class_token.float(), pooled], dim=1)


def frozen_features(
    backbone: Path, pooling: Pooling, images: Sequence[ImageFile], context: Context
) -> NDArray[np.float32]:
    """Return each image's pooled features from the backbone in that folder. They are cached.

    Precomputed embeddings are found by image ID, and returned as they are. The features of
    several backbones are each L2-normalised, and then concatenated.
    """
    if holds_embeddings(backbone):
        return embeddings_of(images, backbone)
    if not (several := backbones_in(backbone)):
        dtype = choose_precision("features", backbone, context)
        return _pooled(backbone, pooling, images, dtype, context)
    blocks = []
    for name, _, folder in several:
        block = _pooled(folder, pooling, images, backbone_precision(name, folder, context), context)
        block /= np.linalg.norm(block, axis=1, keepdims=True).clip(min=1e-12)
        blocks.append(block)
    return np.concatenate(blocks, axis=1)


def standardising_spread(spread: Tensor, backbone: Path) -> Tensor:
    """Return what to divide a frozen backbone's features by, given their standard deviations."""
    # The floor keeps a nearly constant feature from being amplified.
    floored = spread.clamp(min=max(0.1 * spread.mean().item(), 1e-12))
    if widths := concatenated_widths(backbone):  # Else the widest would dominate.
        floored /= torch.from_numpy(balancing_scale((spread / floored).numpy().ravel(), widths))
    return floored


def balancing_scale(spread: NDArray[np.float32], widths: Sequence[int]) -> NDArray[np.float32]:
    """Return a factor for each column, after which all backbones have the same total variance.

    `spread` is each column's standard deviation over the training images. Equal norms are not
    enough: a backbone that gives all medical images similar vectors would barely move a cosine.
    """
    blocks = np.split(spread.astype(np.float64), np.cumsum(widths)[:-1])
    variances = np.array([np.square(block).sum() for block in blocks])
    # The floor keeps the rounding errors of a constant backbone from being amplified.
    variances = variances.clip(min=max(_LEAST_SHARE * variances.mean(), 1e-24))
    factors: NDArray[np.float32] = np.sqrt(variances.mean() / variances).astype(np.float32)
    return factors.repeat(widths)


def _pooled(
    backbone: Path,
    pooling: Pooling,
    images: Sequence[ImageFile],
    dtype: torch.dtype,
    context: Context,
) -> NDArray[np.float32]:
    power = pooling.power.item() if pooling.kind == "gem" else _DEFAULT_POWER
    # The backbone's pass takes nearly all the time, so cache every kind of pooling from it.
    poolings = [Pooling(kind, power=power) for kind in _KINDS]

    @torch.no_grad()
    def extract(block: Sequence[ImageFile]) -> Iterator[NDArray[np.float32]]:
        for grid, token in Backbone.load(backbone).run_frozen(block, dtype):
            vectors = [pool(FeatureMap(grid, None)) for pool in poolings]
            yield torch.stack(vectors + ([] if token is None else [token]), dim=1).cpu().numpy()

    key = {"backbone": backbone, "power": power, "dtype": str(dtype)}
    rows = image_rows("features", key, images, extract, context)
    # A row holds a vector for each pooling, then any class token.
    wanted = [*range(len(_KINDS), rows.shape[1]), _KINDS.index(pooling.kind)]
    features = np.empty((len(images), len(wanted), rows.shape[2]), dtype=np.float32)
    for start in range(0, len(images), _ROWS_AT_ONCE):
        chunk = slice(start, start + _ROWS_AT_ONCE)
        features[chunk] = rows[chunk][:, wanted]
    return features.reshape(len(images), -1)
