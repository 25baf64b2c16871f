"""From image files to the vectors that a captioner's decoder reads."""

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
    Pooling,
    augment,
    best_device,
    frozen_features,
    image_batches,
    image_rows,
    keep_encoder,
    pixel_loader,
)
from clefkit_plugins.captioners.neural.plugins import View

Loader: TypeAlias = Callable[[Sequence[int]], Mapping[str, Tensor]]

_STANDARDISING_IMAGES = 512


class CaptionEncoder(nn.Module):
    """Takes what its `loader` gives: cached vectors if the view is fixed, and pixels otherwise."""

    centre: Tensor
    spread: Tensor

    def __init__(self, view: View, stored: Path, shape: Sequence[int]) -> None:
        super().__init__()
        self.view = view
        self.shape = tuple(shape)
        self._stored = stored
        self.backbone = None if view.is_fixed else Backbone.load(stored)
        self.requires_grad_(not view.freeze)
        self.register_buffer("centre", torch.zeros(self.shape))
        self.register_buffer("spread", torch.ones(self.shape))

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.backbone and self.view.freeze:  # Or its BatchNorm would go on changing.
            self.backbone.eval()
        return self

    def keep_backbone(self, folder: Path) -> None:
        trained = None if self.view.freeze else self.backbone
        keep_encoder(trained or self._stored, folder)

    def standardise(self, images: Sequence[ImageFile], context: Context) -> None:
        """Medical images look much alike to a frozen backbone, so bring out how they differ."""
        some = range(0, len(images), math.ceil(len(images) / _STANDARDISING_IMAGES))
        vectors = self.loader(images, context)(some)["inputs"]
        # Patches share their statistics, so that each still tells its place.
        over = (0,) if self.view.pool_to == 1 else (0, 1)
        spread = vectors.std(dim=over, correction=0)
        self.centre.copy_(vectors.mean(dim=over))
        self.spread.copy_(spread.clamp(min=max(0.1 * spread.mean().item(), 1e-12)))

    def loader(self, images: Sequence[ImageFile], context: Context, once: bool = False) -> Loader:
        """Return a function from positions among the images to the arguments of `forward`."""
        if self.backbone is None:
            rows = self._cached(images, context)
            return lambda at: {"inputs": torch.from_numpy(rows(list(at))).view(-1, *self.shape)}
        if (side := self.view.short_side) is not None:
            return lambda at: _load_uncropped([images[position] for position in at], side)
        size = self.backbone.image_size
        if once:  # Not worth a place in the image cache.
            return lambda at: {
                "inputs": torch.cat([*image_batches([images[position] for position in at], size)])
            }
        pixels = pixel_loader(images, size, context)
        return lambda at: {"inputs": pixels(at)}

    def forward(self, inputs: Tensor, sizes: Tensor | None = None) -> Tensor:
        if self.backbone:
            if sizes is not None:
                inputs = _crop(inputs, sizes, self.backbone.image_size, at_random=self.training)
            if self.training:
                inputs = augment(inputs, rotate=self.view.rotate, crop=1)
            inputs = _vectors(self.backbone(inputs), self.view)
        return (inputs - self.centre) / self.spread

    def _cached(
        self, images: Sequence[ImageFile], context: Context
    ) -> Callable[[list[int]], NDArray[np.float32]]:
        if self.view.pool_to == 1:  # These are the taggers' features too.
            pooling = Pooling(self.view.pooling)
            return frozen_features(self._stored, pooling, images, context).__getitem__

        @torch.no_grad()
        def compute(block: Sequence[ImageFile]) -> Iterator[NDArray[np.float32]]:
            backbone = Backbone.load(self._stored).to(device := best_device())
            for pixels in image_batches(block, backbone.image_size):
                yield _vectors(backbone(pixels.to(device)), self.view).cpu().numpy()

        key = {"backbone": self._stored, "pool_to": self.view.pool_to}
        return image_rows("patches", key, images, compute, context).__getitem__


def memory_shape(view: View, stored: Path) -> tuple[int, ...]:
    """Return the vectors x channels of one image, or say why the backbone cannot give this view."""
    backbone = Backbone.load(stored)
    if view.short_side is not None and view.short_side < backbone.image_size:
        raise UsageError(
            f"short_side={view.short_side} is less than the {backbone.image_size} px that are "
            "cropped from it. Raise it, or lower image_size."
        )
    features = backbone.probe()
    patches = features.grid.shape[2]
    if view.pool_to and view.pool_to**2 > patches:
        raise UsageError(
            f"pool_to={view.pool_to} asks for more than the backbone's {patches} patches. "
            "To keep them all, use pool_to=none."
        )
    return tuple(_vectors(features, view).shape[1:])


def _vectors(features: FeatureMap, view: View) -> Tensor:
    grid, class_token = features
    if view.pool_to == 1:
        pooled: Tensor = Pooling(view.pooling).to(grid.device)(features)
        return pooled.view(len(grid), -1, grid.shape[1])
    if view.pool_to:
        square = grid.unflatten(2, (math.isqrt(grid.shape[2]), -1))
        grid = functional.adaptive_avg_pool2d(square, view.pool_to).flatten(2)
    patches = grid.transpose(1, 2)
    return patches if class_token is None else torch.cat([class_token[:, None], patches], dim=1)


def _load_uncropped(images: Sequence[ImageFile], short_side: int) -> dict[str, Tensor]:
    """The images differ in shape, so their pixels are laid end to end."""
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
        spare = [length - side for length in size]
        top, left = (int(torch.randint(room + 1, ())) if at_random else room // 2 for room in spare)
        squares.append(image.view(*size, 3)[top : top + side, left : left + side])
    return torch.stack(squares).permute(0, 3, 1, 2)
