"""The options of every trained tagger. They live here so that listing them needs no torch."""

from typing import Annotated, Literal

from pydantic import Field

from clefkit.api.citations import Citation, cite
from clefkit.api.idle import in_effect, names_in
from clefkit.api.plugin import Affects, Plugin, inherited_options
from clefkit.api.runs import FinishedRun
from clefkit.api.training import (
    Brightness,
    Contrast,
    Crop,
    Rotation,
    TrainingOptions,
    augmentation_of,
)

LOSS_OPTIONS = {
    "asymmetric": ("negative_focus", "negative_clip", "positive_focus"),
    "focal": ("focal_gamma", "focal_alpha"),
}


class TaggerOptions(TrainingOptions):
    """A trained tagger's augmentation, loss, early stopping and starting weights."""

    rotate: Rotation = 0.0
    crop: Crop = 1.0
    brightness: Brightness = 0.0
    contrast: Contrast = 0.0
    loss: Literal["bce", "asymmetric", "focal"] = "bce"
    """Binary cross-entropy. `asymmetric` (Ridnik et al., 2021) down-weights easy negatives, and
    `focal` (Lin et al., 2017) all easy cases."""
    negative_focus: float = Field(default=4.0, ge=0)
    """Asymmetric loss: a negative is weighted by its predicted probability to this power."""
    negative_clip: float = Field(default=0.05, ge=0, lt=1)
    """Asymmetric loss: the margin that is first subtracted from a negative's probability."""
    positive_focus: float = Field(default=0.0, ge=0)
    """Asymmetric loss: a positive is weighted by 1 minus its probability, to this power."""
    focal_gamma: float = Field(default=2.0, ge=0)
    """Focal loss: each term is weighted by the probability of the wrong answer to this power."""
    focal_alpha: float = Field(default=0.25, gt=0, lt=1)
    """Focal loss: the weight of the positives. The negatives get 1 minus this."""
    stop_on: Literal["loss", "f1", "micro-f1"] = "loss"
    """The early-stopping metric on tune. `f1` is the task's, a mean over images. Both F1s take
    their best threshold from 0.05 to 0.95."""
    tta: Annotated[tuple[Literal["zoom", "rotate", "mirror"], ...], Affects.PREDICTION] = Field(
        default=(), max_length=100
    )
    """Test-time augmentation: also score these views, and average. `zoom` crops to 90% of each
    side, `rotate` turns by 7 degrees both ways, and `mirror` swaps left and right. `rotate` costs
    two more passes through the backbone, and the others one each."""
    init: FinishedRun | None = None
    """@RUN: start from the weights of that run's tagger. Its backbone, image size, pooling and
    head carry over. Output rows are matched by CUI."""

    def idle_options(self) -> dict[str, str]:
        return super().idle_options() | {
            key: f"matters only with loss={loss}"
            for loss, keys in LOSS_OPTIONS.items()
            for key in keys
            if loss != self.loss
        }

    def citations(self) -> list[Citation]:
        works = {"asymmetric": ["benbaruch2020asymmetric"], "focal": ["lin2017focal"]}
        return super().citations() + cite(*works.get(in_effect(self, "loss"), ()))

    @property
    def augmentation(self) -> dict[str, float]:
        """The keyword arguments of `clefkit.nn.augment` that are turned on."""
        return augmentation_of(self)


class FinetuneOptions(Plugin):
    """How much of a tagger's backbone is trained.

    Under LoRA, every linear map on which the features depend gets an adapter, except in the first
    `freeze_layers`, and the backbone's dropout stays off. A backbone without attention is refused.
    The first phase trains only the head, and its model counts as epoch 0 of the second. In a
    `BackboneTagger`, that phase reads cached features, without augmentation or `accumulate`.

    A fit stores the head and the adapters, and links to the cached base, which an export includes.
    Loading merges them, so prediction needs no peft. `encoder=@RUN` and `init=@RUN` give the
    adapted encoder, and LoRA on that trains new adapters on top.
    """

    finetune: Literal["none", "lora", "whole"] = "whole"
    """`none` trains only the head; `lora` trains the head, then the head and adapters; `whole`
    trains everything."""
    lora_rank: int = Field(default=8, ge=1, le=32_768)
    """The rank of each LoRA adapter. Its alpha is twice that."""

    @classmethod
    def _is_own_option(cls, key: str) -> bool:
        # An author who declares one of these and reads it has a fine-tuning of their own.
        return key in ("finetune", "lora_rank") and key in names_in([cls])

    def idle_options(self) -> dict[str, str]:
        idle, finetune = super().idle_options(), inherited_options(self).finetune
        if finetune != "lora" and "lora_rank" not in self._hidden:
            idle["lora_rank"] = "matters only with finetune=lora"
        if finetune == "none":
            idle["backbone_lr"] = "needs a backbone that is trained, not a frozen one"
        return idle

    def citations(self) -> list[Citation]:
        keys = ["hu2022lora"] if in_effect(self, "finetune") == "lora" else []
        return super().citations() + cite(*keys)


def lora_rank_of(tagger: FinetuneOptions) -> int:
    """Return the rank of the adapters that clefkit trains for a tagger, or 0 if there are none."""
    options = inherited_options(tagger)
    return options.lora_rank if options.finetune == "lora" else 0
