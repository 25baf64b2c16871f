"""The options of `vlm`. This module loads no torch."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from clefkit.api import (
    IN_THE_FOLDER,
    Affects,
    BackboneOptions,
    Captioner,
    GuidanceOptions,
    RewardOptions,
    Weights,
)
from clefkit_plugins.captioners.vlm.prompt_options import PromptOptions

_TRAINING = {*RewardOptions.model_fields, "recompute"} - {"precision", "init"}


class VlmOptions(PromptOptions, GuidanceOptions, RewardOptions, Captioner):
    model: str = "HuggingFaceTB/SmolVLM-256M-Instruct"
    """A model that transformers loads as AutoModelForImageTextToText."""
    weights: Weights = "required"
    """Pretrained weights: `required`, `optional` (else random), `none`, or a local folder."""
    finetune: Literal["none", "lora", "whole"] = "none"
    """`none` only prompts; `lora` trains adapters outside the image encoder; `whole` trains all."""
    quantize: Literal["none", "4bit", "8bit"] = "none"
    """Hold the frozen linear layers in this many bits, but not the image encoder or the LM head."""
    lora_rank: int = Field(default=16, ge=1)
    """The rank of each LoRA adapter."""
    recompute: Annotated[bool, Affects.NOTHING] = False
    """Gradient checkpointing: recompute activations in the backward pass, to save memory."""

    backbone_weights: Literal["auto"] | Weights = Field(default="auto", union_mode="left_to_right")
    """As `weights`, for the backbone; `auto` follows `weights`, unless that is a path."""
    tiles: bool = False
    """Let SmolVLM and Idefics also see enlarged tiles, at up to 17 times the cost."""

    predict_batch: Annotated[Literal["auto"] | PositiveInt, Affects.NOTHING] = "auto"
    """The most images in a batch in prediction; `auto` starts at 8, and grows to fill a GPU."""

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.quantize != "none" and self.finetune == "whole":
            raise ValueError("finetune=whole cannot train quantised weights: use finetune=lora")
        # Left unstated, `finetune` carries over from that run.
        if self.init and self.finetune == "none" and "finetune" in self.model_fields_set:
            raise ValueError("init matters only with finetune=lora or whole")
        return self

    def idle_options(self) -> dict[str, str]:
        idle = super().idle_options()
        if self.finetune != "lora":
            idle["lora_rank"] = "matters only with finetune=lora"
        if self.finetune == "none":
            idle |= dict.fromkeys(sorted(_TRAINING), "matters only with finetune=lora or whole")
        if isinstance(self.weights, Path):
            idle["model"] = IN_THE_FOLDER
        if self.init:
            idle["model"] = why = f"has no effect with init={self.init}, which brings its own model"
            if not (self.neighbours and self.backbone_weights == "auto"):
                idle["weights"] = why
        return idle

    def retriever(self) -> BackboneOptions:
        """Return the options of the backbone that finds the neighbours."""
        weights = self.backbone_weights
        if weights == "auto":
            weights = "required" if isinstance(self.weights, Path) else self.weights
        return BackboneOptions(backbone=self.backbone, weights=weights)
