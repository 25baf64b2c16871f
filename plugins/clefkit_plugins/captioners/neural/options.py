"""The options of `cnn-rnn` and `encoder-decoder`. This module loads no torch."""

import json
from abc import abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from clefkit.api import (
    IN_THE_FOLDER,
    Affects,
    BackboneOptions,
    Captioner,
    DecodingOptions,
    FinishedRun,
    FittedModel,
    RewardOptions,
    TrainingOptions,
    Weights,
    backbone_names,
    fitted_options,
)

DESIGN = "design.json"
_STARTING_WEIGHTS = ("weights", "decoder_weights")


def stored_design(folder: Path) -> dict[str, Any]:
    """Return the options in `design` with which the model in this folder was built."""
    design: dict[str, Any] = json.loads((folder / DESIGN).read_bytes())
    return design


@dataclass(frozen=True, kw_only=True)
class EncoderConfig:
    """How an image becomes the vectors that a decoder reads."""

    freeze: bool = True
    pool_to: int | None = 1
    pooling: Literal["max", "mean", "gem"] = "mean"
    short_side: int | None = None
    rotate: float = 0.0

    @property
    def is_cacheable(self) -> bool:
        """Whether an image gives the same vectors in every epoch."""
        return self.freeze and not self.rotate and self.short_side is None


class CaptionerOptions(DecodingOptions, RewardOptions, BackboneOptions, Captioner):
    """The options that do not depend on the kind of decoder."""

    design: ClassVar[tuple[str, ...]] = ("backbone", "image_size", "clean_text")
    """The options that are stored with the model, and that `init` takes from its run."""

    candidates: Annotated[int, Affects.PREDICTION] = Field(default=1, ge=1)
    """Offer this many beams or samples to an ensembler, best first."""
    concepts: Annotated[FinishedRun | None, Affects.PREDICTION] = None
    """@RUN: guide the search towards the concepts that this tagger finds (DMMCS)."""
    concept_weight: Annotated[float, Affects.PREDICTION] = Field(default=0.15, ge=0, lt=1)
    """The share of the guidance by `concepts` in a caption's score."""
    train_tokens: int = Field(default=80, ge=1)
    """Cut captions to this many tokens in training."""
    clean_text: bool = False
    """Train on captions in lower case, with no punctuation and with `number` for digits."""
    stop_on: str = "loss"
    """What picks the best epoch: `loss`, or the SPEC of a metric, computed on greedy captions."""
    l2: float = Field(default=0.0, ge=0)
    """An L2 penalty: add this times half the sum of the squared trained weights to the loss."""
    # Stated again, as release 0.1.0's cache keys hold these four even at their defaults.
    init: FinishedRun | None = None
    """@RUN: start from that run's model, with its encoder, decoder and vocabulary."""
    loss: Literal["cross-entropy", "scst", "grpo"] = "cross-entropy"
    reward: str = "rouge1"
    cross_entropy_share: float = 0.0

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        self.check_candidates(self.candidates)
        if self.concepts is not None and self.samples:
            raise ValueError("concepts guides the search, so it cannot go with top_k or top_p")
        if isinstance(self.concepts, FinishedRun) and self.concepts.task != "concepts":
            raise ValueError(
                f"concepts needs a run of taggers, and {self.concepts} writes captions"
            )
        if self.loss != "cross-entropy" and self.init is None and not self.sft_epochs:
            raise ValueError(
                f"loss={self.loss} refines a trained model: name its run with init=@RUN, or train "
                "it first with sft_epochs=N"
            )
        return self

    def idle_options(self) -> dict[str, str]:
        idle = super().idle_options()
        if self.concepts is None:
            idle["concept_weight"] = "needs a tagger: name its run with concepts=@RUN"
        else:
            idle.pop("length_penalty", None)  # It weighs the caption against the guidance.
        if self.init:
            why = f"has no effect with init={self.init}, which brings its own model"
            idle |= dict.fromkeys((*self.design, *_STARTING_WEIGHTS, "encoder"), why)
        return idle

    def carried_options(self) -> dict[str, Any]:
        if not (models := self.init_models()):
            return super().carried_options()
        weights = fitted_options(models[0].plugin, _STARTING_WEIGHTS)
        return weights | stored_design(models[0].folder)

    def init_models(self) -> list[FittedModel]:
        """Return the members of `init` that have this kind of decoder."""
        members = self.init.members if isinstance(self.init, FinishedRun) else ()
        return [one for one in members if getattr(one.plugin, "design", None) == self.design]

    @abstractmethod
    def encoder_config(self) -> EncoderConfig: ...


class GruOptions(CaptionerOptions):
    design = (*CaptionerOptions.design, "pooling", "embedding", "hidden")

    pooling: Literal["max", "mean", "gem"] = "mean"
    """How the feature map is pooled into one vector."""
    embedding: int = Field(default=256, ge=1)
    """The size of the word and image embeddings."""
    hidden: int = Field(default=256, ge=1)
    """The size of the GRU's hidden state."""
    dropout: float = Field(default=0.3, ge=0, lt=1)
    """Dropout on the image features, the word embeddings and the GRU's output."""
    min_count: int = Field(default=4, ge=1)
    """A word must occur this many times in the training captions to enter the vocabulary."""

    def encoder_config(self) -> EncoderConfig:
        return EncoderConfig(pooling=self.pooling)


class TransformerOptions(CaptionerOptions, TrainingOptions):
    design = (*CaptionerOptions.design, "decoder", "pool_to", "short_side")

    decoder: str = "distilbert/distilgpt2"
    """A transformers model that can take cross-attention, such as GPT-2, BERT or RoBERTa."""
    decoder_weights: Literal["auto"] | Weights = Field(default="auto", union_mode="left_to_right")
    """As `weights`, for the decoder; `auto` follows `weights`, unless that is a path."""
    freeze: bool = False
    """Do not train the backbone. Its output is then cached, if there is no augmentation."""
    pool_to: int | None = Field(default=None, ge=1)
    """Average-pool the patch grid to this many patches on each side; 1 is the cheapest."""
    short_side: int | None = Field(default=None, ge=16)
    """Scale the shorter side to this many px, and crop: at random in training, else centrally."""
    rotate: float = Field(default=0.0, ge=0, le=180)
    """Augment: rotate training images by up to this many degrees."""

    @model_validator(mode="after")
    def _check_several_backbones(self) -> Self:
        names = backbone_names(self.backbone, self.init or self.encoder or self.weights)
        if len(names) > 1 and not (self.encoder_config().is_cacheable and self.pool_to == 1):
            raise ValueError(
                f"backbone={self.backbone} names several backbones, which give only pooled, frozen "
                "features: set freeze=true,pool_to=1,rotate=0,short_side=none, or name one"
            )
        return self

    def idle_options(self) -> dict[str, str]:
        idle = super().idle_options()
        if self._weights_serve_the_decoder:
            idle.pop("weights", None)
        if isinstance(self.decoder_weights, Path) and not self.init:
            idle["decoder"] = IN_THE_FOLDER
        if self.freeze:
            idle["backbone_lr"] = "needs a backbone that is trained, not a frozen one"
        return idle

    def carried_options(self) -> dict[str, Any]:
        carried = super().carried_options()
        if self._weights_serve_the_decoder:
            carried.pop("weights", None)
        return carried

    @property
    def _weights_serve_the_decoder(self) -> bool:
        return self.decoder_weights == "auto" and not self.init

    @property
    def decoder_source(self) -> Weights:
        if self.decoder_weights != "auto":
            return self.decoder_weights
        return "required" if isinstance(self.weights, Path) else self.weights

    def encoder_config(self) -> EncoderConfig:
        return EncoderConfig(
            freeze=self.freeze, pool_to=self.pool_to, short_side=self.short_side, rotate=self.rotate
        )
