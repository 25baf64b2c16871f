"""Test-time augmentation: each view is an image with its own digest, so it is cached too."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from PIL import Image, ImageOps

from clefkit.api import ImageFile, Reporter

_MARGIN = 0.05
_DEGREES = 7

Transform = Callable[[Image.Image], Image.Image]


def _zoom(image: Image.Image) -> Image.Image:
    x, y = (int(side * _MARGIN) for side in image.size)
    return image.crop((x, y, image.width - x, image.height - y))


def _rotation(degrees: float) -> Transform:
    return lambda image: image.rotate(degrees, Image.Resampling.BICUBIC)


# For each value of `tta`, its transforms by name. The names are part of cache keys.
_VIEWS: dict[str, dict[str, Transform]] = {
    "zoom": {f"zoom{_MARGIN}": _zoom},
    "rotate": {f"rotate{degrees}": _rotation(degrees) for degrees in (_DEGREES, -_DEGREES)},
    "mirror": {"mirror": ImageOps.mirror},
}


@dataclass(frozen=True, kw_only=True)
class _View(ImageFile):
    transform: Transform

    def open(self) -> Image.Image:
        return self.transform(super().open())


def tta_views(
    images: Sequence[ImageFile], kinds: Sequence[str], reporter: Reporter
) -> list[Sequence[ImageFile]]:
    """Return the original images, then a transformed copy of them for each view of `tta`."""
    if "mirror" in kinds:
        reporter.warn("tta=mirror swaps left and right, which blurs the concepts that name a side.")
    transforms = {name: transform for kind in kinds for name, transform in _VIEWS[kind].items()}
    views: list[Sequence[ImageFile]] = [images]
    for name, transform in transforms.items():
        view = [
            _View(id=one.id, path=one.path, digest=f"{one.digest}-{name}", transform=transform)
            for one in images
        ]
        views.append(view)
    return views
