"""The options of the training loop. They live here so that listing them needs no torch."""

from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, TypeAlias

from pydantic import BeforeValidator, Field, PositiveFloat, model_validator

from clefkit.api.citations import Citation, cite
from clefkit.api.idle import in_effect, replaces
from clefkit.api.models import Precision
from clefkit.api.plugin import Affects, Plugin

if TYPE_CHECKING:
    from torch.optim import Optimizer

# The options that several classes offer.
PrecisionOption: TypeAlias = Annotated[
    Precision,
    Field(
        description="The networks' floating-point format; `auto` is the fitting device's fastest."
    ),
]
InputSize: TypeAlias = Annotated[
    int,
    Field(ge=1, le=8_192, description="Images are resized to a square of this many pixels a side."),
]
_BY_COMMAS = BeforeValidator(
    lambda value: value.split(",") if isinstance(value, str) and value != "auto" else value
)
PixelMean: TypeAlias = Annotated[
    tuple[float, float, float] | Literal["auto"],
    _BY_COMMAS,
    Field(description="Subtracted from RGB, from 0 to 1. `auto`: a timm model's, or ImageNet's."),
]
PixelStd: TypeAlias = Annotated[
    tuple[PositiveFloat, PositiveFloat, PositiveFloat] | Literal["auto"],
    _BY_COMMAS,
    Field(description="RGB is then divided by this. `auto`: a timm model's, or ImageNet's."),
]
Rotation: TypeAlias = Annotated[
    float,
    Field(
        ge=0, le=180, description="Augmentation: rotate training images by up to this many degrees."
    ),
]
Crop: TypeAlias = Annotated[
    float,
    Field(
        gt=0,
        le=1,
        description="Augmentation: crop at random, keeping at least this share of the area.",
    ),
]
Brightness: TypeAlias = Annotated[
    float,
    Field(
        ge=0,
        le=1,
        description="Augmentation: change the brightness by up to this fraction, such as 0.2.",
    ),
]
Contrast: TypeAlias = Annotated[
    float,
    Field(
        ge=0,
        le=1,
        description="Augmentation: change the contrast by up to this fraction, such as 0.2.",
    ),
]
IMAGENET = {"pixel_mean": (0.485, 0.456, 0.406), "pixel_std": (0.229, 0.224, 0.225)}
_NO_AUGMENTATION = {"rotate": 0, "crop": 1, "brightness": 0, "contrast": 0}


def augmentation_of(plugin: Plugin) -> dict[str, float]:
    """Return the keyword arguments of `clefkit.nn.augment` that a plugin's options turn on."""
    stated = {key: getattr(plugin, key) for key in _NO_AUGMENTATION}
    return {key: value for key, value in stated.items() if value != _NO_AUGMENTATION[key]}


class PrecisionOptions(Plugin):
    """The option of `clefkit.nn.choose_precision` alone. Other groups have it too."""

    precision: PrecisionOption = "auto"


class TrainingOptions(Plugin):
    """The options of `clefkit.nn.train`. Inherit them beside a plugin kind."""

    precision: PrecisionOption = "auto"
    epochs: int = Field(default=10, ge=1, le=1_000_000)
    """The most epochs to train."""
    min_epochs: int = Field(default=0, ge=0, le=1_000_000)
    """Epochs that must pass before `patience` can stop the training."""
    patience: int = Field(default=3, ge=1, le=1_000_000)
    """Stop after this many epochs without a better result on tune. The best weights are kept."""
    batch_size: int = Field(default=32, ge=1, le=1_000_000)
    """Images in each optimiser step, over all devices."""
    accumulate: int = Field(default=1, ge=1, le=1_000_000)
    """Split each batch into this many micro-batches and add up their gradients, to save memory."""
    lr: float = Field(default=1e-3, gt=0)
    """The peak learning rate."""
    backbone_lr: float | None = Field(default=None, gt=0)
    """The backbone's own peak learning rate, in place of `lr`. It follows the same schedule."""
    lr_decay: float = Field(default=0.05, ge=0, le=1)
    """The learning rate falls to this fraction of `lr` over `epochs`."""
    warmup_steps: int = Field(default=0, ge=0, le=100_000_000)
    """Optimiser steps over which the learning rate first rises to `lr`."""
    weight_decay: float = Field(default=0.0, ge=0)
    """Decoupled weight decay, as in AdamW."""
    clip_norm: float | None = Field(default=None, gt=0)
    """Clip the gradient to this norm."""
    compile: Annotated[bool, Affects.NOTHING] = False
    """Use torch.compile, which takes minutes to start and pays off only in long training.
    Changing it retrains nothing."""
    schedule: Literal["linear", "cosine", "plateau"] = Field(default="linear")
    """How the learning rate falls to `lr_decay`. `plateau` lowers it when tune stops improving."""
    plateau_patience: int = Field(default=1, ge=1, le=1_000_000)
    """For schedule=plateau: lower the rate after this many epochs without a better result."""
    plateau_factor: float = Field(default=0.5, gt=0, lt=1)
    """For schedule=plateau: multiply the rate by this each time."""
    ema: float = Field(default=0.0, ge=0, lt=1)
    """Evaluate and keep a moving average of the weights, with this decay per step, as in 0.999."""

    @model_validator(mode="after")
    def _check_plateau(self) -> Self:
        stops_first = self.min_epochs <= self.patience <= self.plateau_patience
        if self.schedule == "plateau" and stops_first:
            raise ValueError(
                f"patience={self.patience} would stop the training before schedule=plateau lowers "
                f"the rate: raise it above plateau_patience={self.plateau_patience}"
            )
        return self

    def idle_options(self) -> dict[str, str]:
        keys = () if self.schedule == "plateau" else ("plateau_patience", "plateau_factor")
        idle = super().idle_options() | dict.fromkeys(keys, "matters only with schedule=plateau")
        if replaces(self, "make_optimizer"):
            why = "has no effect, as the class's make_optimizer does not take it from `groups`"
            idle |= dict.fromkeys(self._dropped_by_the_optimizer(), why)
        return idle

    def citations(self) -> list[Citation]:
        is_adamw = type(self).make_optimizer is TrainingOptions.make_optimizer
        keys = ["loshchilov2019adamw"] if is_adamw and in_effect(self, "weight_decay") else []
        return super().citations() + cite(*keys)

    def make_optimizer(self, groups: list[dict[str, Any]]) -> "Optimizer":
        """Return the optimiser of these parameter groups. The default is AdamW.

        Each group has `params`, `lr` and `weight_decay`, and may be split or changed. The `lr` that
        a group has in the returned optimiser is its peak, which the schedule scales.
        """
        from torch.optim import AdamW

        return AdamW(groups, fused=True)

    def _dropped_by_the_optimizer(self) -> list[str]:
        """Return the options whose change leaves an optimiser of two tiny weights the same."""
        from torch import nn, zeros

        def settings(**changed: float) -> list[dict[str, Any]]:
            weights = [nn.Parameter(zeros(2, 2)), nn.Parameter(zeros(2))]
            group = {"params": weights, "lr": 1e-3, "weight_decay": 1e-3} | changed
            return [made | {"params": None} for made in self.make_optimizer([group]).param_groups]

        try:
            usual = settings()
            dropped = [key for key in ("lr", "weight_decay") if settings(**{key: 0.1}) == usual]
        except Exception:  # It may need the real groups. Training reports a fault of its own.
            return []
        return [*dropped, "backbone_lr"] if "lr" in dropped else dropped
