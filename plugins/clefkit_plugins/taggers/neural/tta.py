"""Test-time augmentation: each view of an image is an image of its own, and is cached as one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from PIL import Image, ImageOps

from clefkit.api import ImageFile

_MARGIN = 0.05
_DEGREES = 7

Change = Callable[[Image.Image], Image.Image]


def _zoom(image: Image.Image) -> Image.Image:
    x, y = (int(side * _MARGIN) for side in image.size)
    return image.crop((x, y, image.width - x, image.height - y))


def _turn(degrees: float) -> Change:
    return lambda image: image.rotate(degrees, Image.Resampling.BICUBIC)


# The inner names go into cache keys.
_VIEWS: dict[str, dict[str, Change]] = {
    "zoom": {f"zoom{_MARGIN}": _zoom},
    "rotate": {f"rotate{degrees}": _turn(degrees) for degrees in (_DEGREES, -_DEGREES)},
    "mirror": {"mirror": ImageOps.mirror},
}


@dataclass(frozen=True, kw_only=True)
class _View(ImageFile):
    change: Change

    def open(self) -> Image.Image:
        return self.change(super().open())


def views_of(images: Sequence[ImageFile], kinds: Sequence[str]) -> list[Sequence[ImageFile]]:
    """Return the images as they are, and then once more for each view of these kinds."""
    changes = {name: change for kind in kinds for name, change in _VIEWS[kind].items()}
    views: list[Sequence[ImageFile]] = [images]
    for name, change in changes.items():
        views.append(
            [
                _View(id=one.id, path=one.path, digest=f"{one.digest}-{name}", change=change)
                for one in images
            ]
        )
    return views
