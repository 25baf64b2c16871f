"""The options of the trained taggers, which both the plugin classes and the networks read."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, PositiveInt, field_validator, model_validator

from clefkit.api import (
    IN_THE_FOLDER,
    BackboneOptions,
    FinishedRun,
    Plugin,
    Tagger,
    TaggerOptions,
    Weights,
    backbone_names,
    fitted_options,
    init_member,
)

_NEED_PIXELS = ("rotate", "crop", "brightness", "contrast", "learn_gem_power")
_BACKBONE = ("backbone", "weights", "image_size")
_HEAD = ("pooling", "gem_power", "hidden", "modalities", "temperature", "mixed")


class CnnOptions(BackboneOptions, TaggerOptions, Tagger):
    freeze: bool = False
    """Train only the head. Features are then computed once, for all members on this backbone."""
    freeze_layers: int = Field(default=0, ge=0)
    """Freeze the backbone's first N layers. Only layers with weights count."""
    pooling: Literal["max", "mean", "gem"] = "gem"
    """The global pooling of the feature map. `gem` is the generalised mean."""
    gem_power: float = Field(default=3.0, ge=1)
    """GeM's power: 1 gives mean pooling, and a high power approaches max pooling."""
    learn_gem_power: bool = False
    """Train GeM's power, starting from `gem_power`."""
    hidden: tuple[PositiveInt, ...] = (512,)
    """The widths of the head's hidden layers, such as 1024,512; `none` for a linear head."""
    dropout: float = Field(default=0.5, ge=0, lt=1)
    """Dropout before each layer of the head."""

    @model_validator(mode="before")
    @classmethod
    def _freeze_with_embeddings(cls, options: Any) -> Any:
        stated = isinstance(options, dict) and options.get("embeddings")
        return {"freeze": True} | options if stated and stated != "none" else options

    @model_validator(mode="after")
    def _check_backbone(self) -> Self:
        if self.embeddings and not self.freeze:
            raise ValueError("freeze=false needs a backbone and pixels, which embeddings replace")
        if self._has_several_backbones and not self.freeze:
            raise ValueError(
                f"backbone={self.backbone} names several backbones, which cannot be trained: add "
                "freeze=true, or name one"
            )
        return self

    def idle_options(self) -> dict[str, str]:
        idle = super().idle_options()
        if self.pooling != "gem":
            idle |= dict.fromkeys(("gem_power", "learn_gem_power"), "matters only with pooling=gem")
        if self.freeze:
            why = "needs a backbone that is trained, not a frozen one"
            idle |= dict.fromkeys(("backbone_lr", "freeze_layers"), why)
        if self.embeddings:
            why = "needs a backbone and pixels, which embeddings replace"
            idle |= dict.fromkeys((*_NEED_PIXELS, "gem_power", "freeze_layers", "tta", "init"), why)
        elif self.init:
            why = f"has no effect with init={self.init}, which brings its own backbone"
            idle |= dict.fromkeys((*_BACKBONE, "encoder"), why)
        elif self._has_several_backbones:  # Each view of `tta` has cached features of its own.
            why = "has no effect with several backbones, whose features are computed once"
            idle |= dict.fromkeys(_NEED_PIXELS, why)
        return idle

    def carried_options(self) -> dict[str, Any]:
        if self.embeddings or not isinstance(self.init, FinishedRun):
            return super().carried_options()
        if (start := init_member(self, lambda one: head_kind(one) is head_kind(self))) is None:
            return {}
        earlier = start.plugin
        return fitted_options(earlier, (*_BACKBONE, *_HEAD, "text_model", "text_weights"))

    @property
    def _has_several_backbones(self) -> bool:
        names = backbone_names(self.backbone, self.init or self.encoder or self.weights)
        return len(names) > 1 and not self.embeddings


class ModalityOptions(CnnOptions):
    modalities: tuple[str, ...] = Field(
        default=("C1306645", "C0040405", "C0024485", "C0041618"), min_length=1
    )
    """The CUIs of the modalities. The default is X-ray, CT, MRI and ultrasound."""

    @field_validator("modalities")
    @classmethod
    def _check_modalities(cls, modalities: tuple[str, ...]) -> tuple[str, ...]:
        if len(set(modalities)) < len(modalities):
            raise ValueError("name each modality once")
        return modalities


class MultitaskOptions(ModalityOptions):
    warmup_steps: int = 50
    modality_weight: float = Field(default=0.5, gt=0, lt=1)
    """The weight of the modality head's loss. The other head's loss gets 1 minus this."""
    weight_step: float = Field(default=0.0, ge=0, lt=1)
    """Adapt `modality_weight` by this fraction after each epoch, such as 0.1; 0 keeps it fixed."""


class ContrastiveOptions(CnnOptions):
    text_model: str = "google-bert/bert-base-uncased"
    """The transformers encoder that embeds the concept names in cui_mapping.csv."""
    text_weights: Weights = "required"
    """The text model's weights: `required`, `optional` (else random), `none`, or a local folder."""
    temperature: float = Field(default=0.1, gt=0)
    """The cosine similarity of an image and a concept is divided by this."""
    mixed: bool = True
    """Also train a classifier head, and mix its probabilities in by a learned weight."""
    learn_k: bool | Literal["auto"] = False
    """Assign an image its top k concepts, with k from a regressor. `auto` is on unless `mixed`."""

    @model_validator(mode="before")
    @classmethod
    def _threshold_with_learned_k(cls, options: Any) -> Any:
        """The regressor acts through the threshold rule, so that is then the default."""
        stated = options.get("learn_k", False) if isinstance(options, dict) else False
        is_off = str(stated).lower() in ("false", "no", "off", "0")
        return options if is_off or "decide" in options else {"threshold": "auto"} | options

    def idle_options(self) -> dict[str, str]:
        idle = super().idle_options()
        if self.text_weights == "none":
            idle["text_model"] = "has no effect with text_weights=none, which embeds no names"
        elif isinstance(self.text_weights, Path):
            idle["text_model"] = IN_THE_FOLDER
        return idle

    @property
    def _learns_k(self) -> bool:
        return not self.mixed if self.learn_k == "auto" else self.learn_k


def head_kind(plugin: Plugin) -> type[CnnOptions] | None:
    """Return the options class of a tagger's head. `init` needs a run with the same one."""
    kinds = (MultitaskOptions, ContrastiveOptions, CnnOptions)
    return next((kind for kind in kinds if isinstance(plugin, kind)), None)
