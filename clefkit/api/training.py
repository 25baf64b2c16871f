"""Options for plugins that use `clefkit.nn`. They live here so that listing them needs no torch.

A released class gains no option, as a plugin may have one of its own under that name.
New ones go into a subclass, which a plugin chooses to inherit.
"""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, TypeAlias

from pydantic import AfterValidator, Field, model_validator

from clefkit.api.backbones import backbone_names, split_backbones
from clefkit.api.carrying import fitted_options
from clefkit.api.idle import replaces
from clefkit.api.plugin import Affects, Plugin
from clefkit.api.runs import FinishedRun

if TYPE_CHECKING:
    from torch.optim import Optimizer

Precision: TypeAlias = Literal["auto", "fp32", "bf16", "fp16"]

_CHOOSE_THE_BACKBONE = ("backbone", "weights", "image_size")

_AbsolutePath: TypeAlias = Annotated[
    Path, AfterValidator(lambda path: path.expanduser().absolute())
]

Weights: TypeAlias = Literal["required", "optional", "none"] | _AbsolutePath
"""Where a model's starting weights come from. `required` and `optional` download them; if that
fails, `required` stops and `optional` uses random weights. `none` is random. A path is local."""


@dataclass(frozen=True, kw_only=True)
class PretrainedModel:
    """A model from which a plugin starts, with the names of the two options that choose it."""

    name: str | None
    """None if the model is given only as a folder of weights."""
    weights: Weights | FinishedRun
    """Where the weights come from: a `Weights` value, or a finished run."""
    name_option: str
    weights_option: str
    """Under this name, the manifest records `pretrained`, `local`, `random` or `@RUN`."""


def each_backbone(model: PretrainedModel) -> list[PretrainedModel]:
    """Return a model for each name in `backbone=A+B`, and any other model as it is."""
    if model.name is None or model.name_option != "backbone":
        return [model]
    parts: list[tuple[str, Any]] = split_backbones(model.name, model.weights)
    return [replace(model, name=name, weights=weights) for name, weights in parts]


@dataclass(frozen=True)
class LoadedModel:
    """How a plugin holds a pretrained model on the device. `doctor` computes its memory from it."""

    model: PretrainedModel
    _: KW_ONLY
    auto_class: str | None = None
    """The transformers class that loads it, such as `AutoModel`. None for a backbone."""
    overrides: Mapping[str, Any] = field(default_factory=dict)
    """Changes to a transformers model's config, such as added cross-attention."""
    trained: bool = False
    """Whether its own weights are trained: in fp32, with AdamW."""
    frozen_layers: int = 0
    """If it is trained, how many of its first layers with weights stay frozen."""
    precision: Precision = "fp32"
    """The format in which frozen weights are stored. Autocast alone leaves them in fp32."""
    quantize: Literal["none", "4bit", "8bit"] = "none"
    """bitsandbytes' format of the linear layers outside the image encoder and the LM head."""
    lora_rank: int = 0
    """The rank of the adapters that are trained on those same layers, if any."""


class PrecisionOptions(Plugin):
    """The option of `clefkit.nn.choose_precision`. The classes below inherit it."""

    precision: Precision = Field(default="auto", exclude_if=lambda precision: precision == "auto")
    """The floating-point format of the networks; `auto` is the fastest on the fitting device."""


class BackboneOptions(PrecisionOptions):
    """The options of `clefkit.nn.fetch_encoder`. Inherit them beside a plugin kind."""

    backbone: str = "efficientnet_b0"
    """A timm or transformers model, such as resnet18 or facebook/dinov2-small; or A+B, frozen."""
    weights: Weights = "required"
    """`required`, `optional` (random if unavailable), `none`, or a path: for A+B, one folder."""
    image_size: Annotated[int, Field(ge=16)] | Literal["auto"] = "auto"
    """Images are resized to a square of this many pixels a side; `auto` is the backbone's size."""
    encoder: FinishedRun | None = None
    """@RUN: take that run's trained backbone, in place of backbone, weights and image_size."""

    def idle_options(self) -> dict[str, str]:
        why = f"has no effect with encoder={self.encoder}, which brings its own backbone"
        replaced = _CHOOSE_THE_BACKBONE if self.encoder else ()
        return super().idle_options() | dict.fromkeys(replaced, why)

    def carried_options(self) -> dict[str, Any]:
        for member in self.encoder.members if isinstance(self.encoder, FinishedRun) else ():
            if isinstance(member.plugin, BackboneOptions):
                return fitted_options(member.plugin, _CHOOSE_THE_BACKBONE)
        return super().carried_options()

    def backbone_models(self) -> list[str]:
        """For `models`: return each backbone's name if its weights come from the hub."""
        from_hub = self.encoder is None and self.weights in ("required", "optional")
        return backbone_names(self.backbone, self.weights) if from_hub else []

    def pretrained_backbone(self) -> PretrainedModel:
        """For `pretrained_models`: describe the backbone."""
        return PretrainedModel(
            name=self.backbone,
            weights=self.encoder or self.weights,
            name_option="backbone",
            weights_option="weights",
        )


class EmbeddingOptions(BackboneOptions):
    """`BackboneOptions` for a plugin that can do with `clefkit.nn.frozen_features` alone."""

    embeddings: tuple[_AbsolutePath, ...] = Field(default=(), exclude_if=lambda files: not files)
    """.npz files with `ids` and `embeddings`, used in place of the backbone and its pooling."""

    def idle_options(self) -> dict[str, str]:
        why = "has no effect with embeddings, which replace the backbone and its pooling"
        replaced = (*_CHOOSE_THE_BACKBONE, "encoder", "pooling") if self.embeddings else ()
        return super().idle_options() | dict.fromkeys(replaced, why)

    def backbone_models(self) -> list[str]:
        return [] if self.embeddings else super().backbone_models()

    def pretrained_models(self) -> Sequence[PretrainedModel]:
        return [] if self.embeddings else [self.pretrained_backbone()]

    def loaded_models(self) -> Sequence[Sequence[LoadedModel]]:
        return [] if self.embeddings else [[LoadedModel(self.pretrained_backbone())]]


class TrainingOptions(PrecisionOptions):
    """The options of `clefkit.nn.train`. Inherit them beside a plugin kind."""

    epochs: int = Field(default=10, ge=1)
    """The most epochs to train."""
    min_epochs: int = Field(default=0, ge=0)
    """Epochs that must pass before `patience` can stop the training."""
    patience: int = Field(default=3, ge=1)
    """Stop after this many epochs without a better result on tune. The best weights are kept."""
    batch_size: int = Field(default=32, ge=1)
    """Images in each optimiser step, over all devices."""
    accumulate: int = Field(default=1, ge=1)
    """Split each batch into this many micro-batches and add up their gradients, to save memory."""
    lr: float = Field(default=1e-3, gt=0)
    """The peak learning rate."""
    lr_decay: float = Field(default=0.05, ge=0, le=1)
    """The learning rate falls to this fraction of `lr` over `epochs`."""
    warmup_steps: int = Field(default=0, ge=0)
    """Optimiser steps over which the learning rate first rises to `lr`."""
    weight_decay: float = Field(default=0.0, ge=0)
    """Decoupled weight decay, as in AdamW."""
    clip_norm: float | None = Field(default=None, gt=0)
    """Clip the gradient to this norm."""
    compile: Annotated[bool, Affects.NOTHING] = False
    """Use torch.compile, which takes minutes to start and pays off only in long training."""


class OptimizerOptions(TrainingOptions):
    """`TrainingOptions` with a choice of schedule, weight averaging and optimiser."""

    schedule: Literal["linear", "cosine", "plateau"] = Field(
        default="linear", exclude_if=lambda schedule: schedule == "linear"
    )
    """How the learning rate falls to `lr_decay`. `plateau` lowers it when tune stops improving."""
    plateau_patience: int = Field(default=1, ge=1, exclude_if=lambda epochs: epochs == 1)
    """For schedule=plateau: lower the rate after this many epochs without a better result."""
    plateau_factor: float = Field(default=0.5, gt=0, lt=1, exclude_if=lambda factor: factor == 0.5)
    """For schedule=plateau: multiply the rate by this each time."""
    ema: float = Field(default=0.0, ge=0, lt=1, exclude_if=lambda decay: decay == 0)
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
            return [one | {"params": None} for one in self.make_optimizer([group]).param_groups]

        try:
            usual = settings()
            dropped = [key for key in ("lr", "weight_decay") if settings(**{key: 0.1}) == usual]
        except Exception:  # It may need the real groups. Training reports a fault of its own.
            return []
        return [*dropped, "backbone_lr"] if "lr" in dropped else dropped


class FineTuningOptions(OptimizerOptions):
    """`OptimizerOptions` for a model with a `clefkit.nn.Backbone`, or a submodule `backbone`."""

    backbone_lr: float | None = Field(default=None, gt=0, exclude_if=lambda lr: lr is None)
    """The backbone's own peak learning rate, in place of `lr`."""
