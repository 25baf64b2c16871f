"""A pretrained vision-language model, prompted as it is or fine-tuned."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from clefkit.api import (
    Affects,
    BackboneOptions,
    Captioner,
    Context,
    FinishedRun,
    ImageFile,
    PretrainedModel,
    TrainingData,
    TrainingOptions,
    UnavailableError,
    Weights,
)
from clefkit_plugins.generation.options import DecodingOptions
from clefkit_plugins.text.concept_names import concept_names
from clefkit_plugins.text.pretrained import transformers_model

_GUIDE_WEIGHT = 0.15


class Vlm(DecodingOptions, TrainingOptions, Captioner):
    """An image-to-text model such as SmolVLM, Qwen-VL, Gemma or BLIP: prompted, or fine-tuned."""

    name = "vlm"

    model: str = "HuggingFaceTB/SmolVLM-256M-Instruct"
    """A model that transformers loads as AutoModelForImageTextToText."""
    weights: Weights = "required"
    """Pretrained weights: `required`, `optional` (else random), `none`, or a local folder."""
    finetune: Literal["none", "lora", "whole"] = "none"
    """Prompt the model as it is, train LoRA adapters on all but its image encoder, or train all."""
    lora_rank: int = Field(default=16, ge=1)
    """The rank of each adapter."""
    train_tokens: int = Field(default=80, ge=1)
    """Cut captions to this many tokens in training."""
    recompute: Annotated[bool, Affects.NOTHING] = False
    """Compute activations again in the backward pass, to save memory."""

    prompt: str = "auto"
    """The instruction; `auto` asks a chat model for a caption, and gives any other none."""
    neighbours: int = Field(default=0, ge=0)
    """Put the captions of this many similar training images in the prompt."""
    backbone: str = "facebook/dinov2-small"
    """The model whose features find the `neighbours`."""
    backbone_weights: Literal["auto"] | Weights = Field(default="auto", union_mode="left_to_right")
    """As `weights`, for the backbone; `auto` follows `weights`, unless that is a path."""
    concepts: FinishedRun | None = None
    """@RUN: put the names of the concepts that this run predicts in the prompt."""
    max_side: int = Field(default=896, ge=32)
    """Scale larger images down to this, before the model's own processing."""
    tiles: bool = False
    """Let SmolVLM and Idefics also see enlarged tiles, at up to 17 times the cost."""

    candidates: Annotated[int, Affects.PREDICTION] = Field(default=1, ge=1)
    """Offer this many beams or samples to an ensembler, best first."""
    # These two came after the first release, so at their defaults they stay out of cache keys.
    guide: Annotated[FinishedRun | None, Affects.PREDICTION] = Field(
        default=None, exclude_if=lambda run: run is None
    )
    """@RUN: guide the search towards the concepts that this tagger finds (DMMCS)."""
    guide_weight: Annotated[float, Affects.PREDICTION] = Field(
        default=_GUIDE_WEIGHT, ge=0, lt=1, exclude_if=lambda weight: weight == _GUIDE_WEIGHT
    )
    """The share of that guidance in a caption's score."""
    predict_batch: Annotated[int, Affects.NOTHING] = Field(default=8, ge=1)
    """Images that are captioned together."""

    epochs: int = 3
    patience: int = 1
    batch_size: int = 8
    lr: float = 1e-4
    clip_norm: float | None = 1.0
    no_repeat_ngram: int = 4

    @model_validator(mode="after")
    def _check_use(self) -> Self:
        if self.candidates > self.beams and not self.samples:
            raise ValueError(
                f"candidates={self.candidates} needs as many beams, or top_k or top_p to sample"
            )
        if self.guide is not None and self.samples:
            raise ValueError("guide steers the search, so it cannot go with top_k or top_p")
        needs = [
            (("epochs", "lr", "train_tokens"), self.finetune != "none", "finetune=lora or whole"),
            (("lora_rank",), self.finetune == "lora", "finetune=lora"),
            (("backbone", "backbone_weights"), self.neighbours > 0, "neighbours=N"),
            (("guide_weight",), self.guide is not None, "guide=@RUN"),
        ]
        for keys, met, condition in needs:
            for key in keys:
                if not met and getattr(self, key) != type(self).model_fields[key].default:
                    raise ValueError(f"{key} matters only with {condition}")
        return self

    def retriever(self) -> BackboneOptions:
        """Return the options of the backbone that finds the neighbours."""
        weights = self.backbone_weights
        if weights == "auto":
            weights = "required" if isinstance(self.weights, Path) else self.weights
        return BackboneOptions(backbone=self.backbone, weights=weights)

    def models(self) -> list[str]:
        # Even random weights need the model's settings and processor.
        own = [] if isinstance(self.weights, Path) else [self.model]
        return own + (self.retriever().backbone_models() if self.neighbours else [])

    def pretrained_models(self) -> list[PretrainedModel]:
        own = transformers_model(self.model, self.weights, "model", "weights")
        backbone = replace(
            self.retriever().pretrained_backbone(), weights_option="backbone_weights"
        )
        return [own, backbone] if self.neighbours else [own]

    def prepare(self, context: Context) -> None:
        if self.concepts is not None:
            concept_names(self.concepts, context)
        if self.guide is not None:
            concept_names(self.guide, context, option="guide")
        if self.finetune == "lora":
            _require_peft()
        from clefkit_plugins.captioners.vlm import training as vlm_training

        vlm_training.prepare(self, context)

    def fit(self, data: TrainingData, folder: Path, context: Context) -> None:
        from clefkit_plugins.captioners.vlm import training as vlm_training

        vlm_training.fit(self, data, folder, context)

    def caption(
        self, images: Sequence[ImageFile], folder: Path, context: Context
    ) -> Iterable[list[str]]:
        if self.finetune == "lora":
            _require_peft()
        from clefkit_plugins.captioners.vlm import decoding as vlm_writing

        return vlm_writing.caption(self, images, folder, context)


def _require_peft() -> None:
    if find_spec("peft") is None:
        raise UnavailableError("finetune=lora needs peft, clefkit's extra `lora`: pip install peft")
