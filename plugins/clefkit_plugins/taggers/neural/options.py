"""The options of the trained taggers, which both the plugin classes and the networks read."""

from typing import Any, Literal, Self

from pydantic import Field, PositiveInt, field_validator, model_validator

from clefkit.api import EmbeddingOptions, Tagger, TaggerOptions, Weights, backbone_names

_NEED_A_BACKBONE = ("freeze_layers", "learn_gem_power", "tta", "init")


class CnnOptions(EmbeddingOptions, TaggerOptions, Tagger):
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
        fields = CnnOptions.model_fields
        stated = [key for key in _NEED_A_BACKBONE if getattr(self, key) != fields[key].default]
        stated += self.augmentation
        if self.embeddings and (stated or not self.freeze):
            what = stated[0] if stated else "freeze=false"
            raise ValueError(f"{what} needs a backbone and pixels, which embeddings replace")
        names = backbone_names(self.backbone, self.init or self.encoder or self.weights)
        if len(names) > 1 and not self.embeddings:
            several = f"backbone={self.backbone} names several backbones"
            if not self.freeze:
                raise ValueError(
                    f"{several}, which cannot be trained: add freeze=true, or name one"
                )
            # Each view of `tta` has cached features of its own.
            if uncached := [key for key in stated if key != "tta"]:
                raise ValueError(
                    f"{several}, whose features are computed once: leave out {uncached[0]}, or "
                    "name one"
                )
        if self.init is not None and self.encoder is not None:
            raise ValueError("init brings its own backbone: leave out encoder")
        if self.freeze and self.backbone_lr:
            raise ValueError("backbone_lr needs a backbone that is trained, not a frozen one")
        return self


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

    @property
    def _learns_k(self) -> bool:
        return not self.mixed if self.learn_k == "auto" else self.learn_k
