"""Options for plugins that use `clefkit.nn`. They live here so that listing them needs no torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, Self, TypeAlias

from pydantic import AfterValidator, Field, model_validator

from clefkit.api.plugin import Affects, Plugin
from clefkit.api.runs import FinishedRun

Weights: TypeAlias = (
    Literal["required", "optional", "none"]
    | Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]
)
"""Where pretrained weights come from: the hub or else stop, the hub or else random, random, or
a local file or folder."""


@dataclass(frozen=True, kw_only=True)
class PretrainedModel:
    """A model from which a plugin starts, with the options that choose it."""

    name: str | None
    """None where a folder of weights takes the place of the name."""
    weights: Weights | FinishedRun
    """The policy that applies to it, or the run from which it is taken."""
    name_option: str
    weights_option: str
    """The manifest's fact of this name says `pretrained`, `local`, `random` or `@RUN`."""


class BackboneOptions(Plugin):
    """The options of `clefkit.nn.fetch_encoder`. Inherit them beside a plugin kind."""

    backbone: str = "efficientnet_b0"
    """A timm model such as resnet18, or a transformers one such as facebook/dinov2-small."""
    weights: Weights = "required"
    """Pretrained weights: `required`, `optional` (else random), `none`, or a local path."""
    image_size: Annotated[int, Field(ge=16)] | Literal["auto"] = "auto"
    """The side of the square to which images are scaled; `auto` is the backbone's own."""
    encoder: FinishedRun | None = None
    """@RUN: take that run's trained backbone, in place of backbone, weights and image_size."""

    def backbone_models(self) -> list[str]:
        """Return the backbone's name, unless its weights come from elsewhere, for `models`."""
        from_hub = self.encoder is None and self.weights in ("required", "optional")
        return [self.backbone] if from_hub else []

    def pretrained_backbone(self) -> PretrainedModel:
        """Return the backbone, for `pretrained_models`."""
        return PretrainedModel(
            name=self.backbone,
            weights=self.encoder or self.weights,
            name_option="backbone",
            weights_option="weights",
        )


class TrainingOptions(Plugin):
    """The options of `clefkit.nn.train`. Inherit them beside a plugin kind."""

    epochs: int = Field(default=10, ge=1)
    """The most epochs to train."""
    min_epochs: int = Field(default=0, ge=0)
    """Epochs that must pass before `patience` can stop the training."""
    patience: int = Field(default=3, ge=1)
    """Stop after this many epochs without a better result on tune. The best weights are kept."""
    batch_size: int = Field(default=32, ge=2)
    """Images in each optimiser step, over all devices."""
    accumulate: int = Field(default=1, ge=1)
    """Run each batch in this many parts, to save memory."""
    lr: float = Field(default=1e-3, gt=0)
    """The highest learning rate of Adam."""
    lr_decay: float = Field(default=0.05, ge=0, le=1)
    """The rate falls linearly to this share of `lr` over `epochs`."""
    warmup_steps: int = Field(default=0, ge=0)
    """Steps over which the rate first rises to `lr`."""
    weight_decay: float = Field(default=0.0, ge=0)
    """Decoupled weight decay, as in AdamW."""
    clip_norm: float | None = Field(default=None, gt=0)
    """Scale the gradient down to this norm where it is larger."""
    compile: Annotated[bool, Affects.NOTHING] = False
    """Use torch.compile, which takes minutes to start and pays only in long training."""

    @model_validator(mode="after")
    def _check_parts(self) -> Self:
        if self.batch_size < 2 * self.accumulate:
            raise ValueError("batch_size must leave two images or more for each accumulated part")
        return self
