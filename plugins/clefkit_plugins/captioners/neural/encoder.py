"""A captioner's image encoder: from image files to the vectors that the decoder reads."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Self, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

from clefkit.api import ClefkitError, Context, ImageFile, UsageError
from clefkit.nn import (
    Backbone,
    FeatureMap,
    ImageRows,
    Pooling,
    augment,
    best_device,
    choose_precision,
    concatenated_widths,
    frozen_features,
    image_batches,
    image_rows,
    keep_encoder,
    pixel_loader,
)
from clefkit_plugins.balancing import balancing_scale
from clefkit_plugins.captioners.neural.options import EncoderConfig

Loader: TypeAlias = Callable[[Sequence[int]], Mapping[str, Tensor]]

_STANDARDISING_IMAGES = 512


class CaptionEncoder(nn.Module):
    """Encodes the output of `loader`: cached features if the config allows, else pixels."""

    centre: Tensor
    spread: Tensor

    def __init__(self, config: EncoderConfig, backbone_folder: Path, shape: Sequence[int]) -> None:
        super().__init__()
        self.config = config
        self.shape = tuple(shape)
        self._folder = backbone_folder
        self.backbone = None if config.is_cacheable else Backbone.load(backbone_folder)
        self.requires_grad_(not config.freeze)
        self.register_buffer("centre", torch.zeros(self.shape))
        self.register_buffer("spread", torch.ones(self.shape))

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.backbone and self.config.freeze:  # Else BatchNorm's statistics would change.
            self.backbone.eval()
        return self

    def save_backbone(self, folder: Path) -> None:
        trained = None if self.config.freeze else self.backbone
        keep_encoder(trained or self._folder, folder)

    def standardise(self, images: Sequence[ImageFile], context: Context) -> None:
        """Fit a standardisation, since a frozen backbone gives medical images similar features."""
        subset = range(0, len(images), math.ceil(len(images) / _STANDARDISING_IMAGES))
        vectors = self.loader(images, context)(subset)["inputs"]
        # All patches share one mean and spread, so that a patch keeps its position signal.
        dims = (0,) if self.config.pool_to == 1 else (0, 1)
        spread = vectors.std(dim=dims, correction=0)
        self.centre.copy_(vectors.mean(dim=dims))
        self.spread.copy_(spread.clamp(min=max(0.1 * spread.mean().item(), 1e-12)))
        if widths := concatenated_widths(self._folder):
            scale = balancing_scale((spread / self.spread)[0].numpy(), widths)
            self.spread /= torch.from_numpy(scale)

    def loader(self, images: Sequence[ImageFile], context: Context, once: bool = False) -> Loader:
        """Return a function from indices into `images` to the arguments of `forward`."""
        if self.backbone is None:
            rows, shape = self._cached_features(images, context), (-1, *self.shape)
            return lambda batch: {"inputs": torch.from_numpy(rows[list(batch)]).view(shape)}
        if (side := self.config.short_side) is not None:
            return lambda batch: _load_uncropped([images[at] for at in batch], side)
        size = self.backbone.image_size
        if once:  # Images that are read only once are not worth caching.
            return lambda batch: {
                "inputs": torch.cat([*image_batches([images[at] for at in batch], size)])
            }
        pixels = pixel_loader(images, size, context)
        return lambda batch: {"inputs": pixels(batch)}

    def forward(self, inputs: Tensor, sizes: Tensor | None = None) -> Tensor:
        if self.backbone:
            if sizes is not None:
                inputs = _crop(inputs, sizes, self.backbone.image_size, at_random=self.training)
            if self.training:
                inputs = augment(inputs, rotate=self.config.rotate, crop=1)
            return self.from_features(self.backbone(inputs))
        return (inputs - self.centre) / self.spread

    def from_features(self, features: FeatureMap) -> Tensor:
        return (_to_memory(features, self.config) - self.centre) / self.spread

    def _cached_features(
        self, images: Sequence[ImageFile], context: Context
    ) -> NDArray[np.float32] | ImageRows:
        if self.config.pool_to == 1:  # Taggers share this cache.
            return frozen_features(self._folder, Pooling(self.config.pooling), images, context)

        dtype = choose_precision("features", self._folder, context)

        def compute(block: Sequence[ImageFile]) -> Iterator[NDArray[np.float32]]:
            for features in Backbone.load(self._folder).run_frozen(block, dtype):
                yield _to_memory(features, self.config).cpu().numpy()

        key: dict[str, object] = {"backbone": self._folder, "pool_to": self.config.pool_to}
        if dtype != torch.float32:  # Release 0.1.0's features, all in fp32, keep their keys.
            key["dtype"] = str(dtype)
        return image_rows("patches", key, images, compute, context)


def memory_shape(config: EncoderConfig, backbone_folder: Path) -> tuple[int, ...]:
    """Return one image's output shape, vectors x channels. Refuse a config that cannot work."""
    widths = concatenated_widths(backbone_folder)
    if widths and config.is_cacheable and config.pool_to == 1:
        return (1, sum(widths))
    backbone = Backbone.load(backbone_folder)
    if config.short_side is not None and config.short_side < backbone.image_size:
        raise UsageError(
            f"short_side={config.short_side} is less than the {backbone.image_size} px that are "
            "cropped from it. Raise it, or lower image_size."
        )
    features = backbone.probe()
    patches = features.grid.shape[2]
    if config.pool_to and config.pool_to**2 > patches:
        raise UsageError(
            f"pool_to={config.pool_to} asks for more than the backbone's {patches} patches. "
            "To keep them all, use pool_to=none."
        )
    return tuple(_to_memory(features, config).shape[1:])


def _to_memory(features: FeatureMap, config: EncoderConfig) -> Tensor:
    grid, class_token = features
    if config.pool_to == 1:
        pooled: Tensor = Pooling(config.pooling).to(grid.device)(features)
        return pooled.view(len(grid), -1, grid.shape[1])
    if config.pool_to:
        square = grid.unflatten(2, (math.isqrt(grid.shape[2]), -1))
        grid = _average_pool(square, config.pool_to).flatten(2)
    patches = grid.transpose(1, 2)
    return patches if class_token is None else torch.cat([class_token[:, None], patches], dim=1)


def _average_pool(square: Tensor, side: int) -> Tensor:
    length = square.shape[-1]
    if length % side == 0 or best_device().type != "mps":
        return functional.adaptive_avg_pool2d(square, side)
    # MPS pools only a grid that `side` divides. These are the windows that other devices use.
    windows = [slice(n * length // side, math.ceil((n + 1) * length / side)) for n in range(side)]
    rows = torch.stack([square[:, :, window].mean(dim=2) for window in windows], dim=2)
    return torch.stack([rows[..., window].mean(dim=3) for window in windows], dim=3)


def centre_crop(image: ImageFile, short_side: int, side: int) -> tuple[Tensor, tuple[int, int]]:
    """Return the pixels that prediction reads, and the scaled image's height and width."""
    inputs, sizes = _load_uncropped([image], short_side).values()
    height, width = sizes[0].tolist()
    return _crop(inputs, sizes, side, at_random=False), (height, width)


def _load_uncropped(images: Sequence[ImageFile], short_side: int) -> dict[str, Tensor]:
    """The images differ in shape, so their pixels are flattened into one tensor, with `sizes`."""
    with ThreadPoolExecutor() as pool:
        scaled = list(pool.map(partial(_scale, short_side=short_side), images))
    return {
        "inputs": torch.from_numpy(np.concatenate([pixels.ravel() for pixels in scaled])),
        "sizes": torch.tensor([pixels.shape[:2] for pixels in scaled]),
    }


def _scale(image: ImageFile, short_side: int) -> NDArray[np.uint8]:
    try:
        picture = image.open()
    except OSError as error:
        raise ClefkitError(f"{image.path} can no longer be read: {error}") from error
    width, height = (round(side * short_side / min(picture.size)) for side in picture.size)
    return np.asarray(picture.resize((width, height), Image.Resampling.BILINEAR))


def _crop(pixels: Tensor, sizes: Tensor, side: int, *, at_random: bool) -> Tensor:
    squares = []
    images = pixels.split((3 * sizes.prod(dim=1)).tolist())
    for image, size in zip(images, sizes.tolist(), strict=True):
        margins = [length - side for length in size]
        top, left = (int(torch.randint(n + 1, ())) if at_random else n // 2 for n in margins)
        squares.append(image.view(*size, 3)[top : top + side, left : left + side])
    return torch.stack(squares).permute(0, 3, 1, 2)
