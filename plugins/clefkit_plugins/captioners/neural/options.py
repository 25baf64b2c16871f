"""The options of `cnn-rnn` and `encoder-decoder`. This module loads no torch."""

from abc import abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from clefkit.api import (
    Affects,
    BackboneOptions,
    Captioner,
    DecodingOptions,
    FineTuningOptions,
    FinishedRun,
    Weights,
    backbone_names,
)
from clefkit_plugins.generation.options import DMMCS_WEIGHT
from clefkit_plugins.reinforcement.options import RewardOptions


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
    concept_weight: Annotated[float, Affects.PREDICTION] = Field(default=DMMCS_WEIGHT, ge=0, lt=1)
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
        if self.concepts is None and self.concept_weight != DMMCS_WEIGHT:
            raise ValueError("concept_weight needs a tagger: name its run with concepts=@RUN")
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
        if self.init is not None and self.encoder is not None:
            raise ValueError("init brings its own encoder: give init or encoder, not both")
        return self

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


class TransformerOptions(CaptionerOptions, FineTuningOptions):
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

    @property
    def decoder_source(self) -> Weights:
        if self.decoder_weights != "auto":
            return self.decoder_weights
        return "required" if isinstance(self.weights, Path) else self.weights

    def encoder_config(self) -> EncoderConfig:
        return EncoderConfig(
            freeze=self.freeze, pool_to=self.pool_to, short_side=self.short_side, rotate=self.rotate
        )
