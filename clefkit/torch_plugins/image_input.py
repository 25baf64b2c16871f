"""The options that say what images a plugin author's own network receives."""

from pydantic import Field, PositiveFloat

from clefkit.api.systems import Member


class ImageInputOptions(Member):
    image_size: int = Field(default=224, ge=1)
    """Images are resized to a square of this many pixels a side."""
    pixel_mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    """Subtracted from red, green and blue, once they are scaled to 0 to 1. Default: ImageNet's."""
    pixel_std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (0.229, 0.224, 0.225)
    """The channels are then divided by this. Default: ImageNet's."""
