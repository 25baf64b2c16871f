"""The options that say what images a plugin author's own network receives."""

from typing import Any, Literal

from pydantic import Field, PositiveFloat, field_validator

from clefkit.api.systems import Member

IMAGENET = {"pixel_mean": (0.485, 0.456, 0.406), "pixel_std": (0.229, 0.224, 0.225)}


class ImageInputOptions(Member):
    image_size: int = Field(default=224, ge=1)
    """Images are resized to a square of this many pixels a side."""
    pixel_mean: tuple[float, float, float] | Literal["auto"] = "auto"
    """Subtracted from red, green and blue, from 0 to 1. `auto`: a timm model's, or ImageNet's."""
    pixel_std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] | Literal["auto"] = "auto"
    """The channels are then divided by this. `auto`: a timm model's, or ImageNet's."""

    @field_validator(*IMAGENET, mode="before")
    @classmethod
    def _split_channels(cls, value: Any) -> Any:
        return value.split(",") if isinstance(value, str) and value != "auto" else value
