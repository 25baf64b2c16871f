"""What `cnn-rnn` and `encoder-decoder` share: how they are trained, and how they write."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal, Self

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
)
from clefkit_plugins.generation.options import DecodingOptions
from clefkit_plugins.text.concept_names import concept_names

if TYPE_CHECKING:
    from clefkit_plugins.captioners.neural.decoder import Decoder

_CONCEPT_WEIGHT = 0.15


@dataclass(frozen=True, kw_only=True)
class View:
    """How an image becomes the vectors that a decoder reads."""

    freeze: bool = True
    pool_to: int | None = 1
    pooling: Literal["max", "mean", "gem"] = "mean"
    short_side: int | None = None
    rotate: float = 0.0

    @property
    def is_fixed(self) -> bool:
        """Whether an image gives the same vectors in every epoch, so that they can be cached."""
        return self.freeze and not self.rotate and self.short_side is None


class TrainedCaptioner(DecodingOptions, TrainingOptions, BackboneOptions, Captioner):
    """An image encoder and a text decoder."""

    design: ClassVar[tuple[str, ...]] = ("backbone", "image_size", "clean_text")
    """The options that are stored with the model, and that `init` takes from its run."""

    candidates: Annotated[int, Affects.PREDICTION] = Field(default=1, ge=1)
    """Offer this many beams or samples to an ensembler, best first."""
    concepts: Annotated[FinishedRun | None, Affects.PREDICTION] = None
    """@RUN: guide the search towards the concepts that this tagger finds (DMMCS)."""
    concept_weight: Annotated[float, Affects.PREDICTION] = Field(
        default=_CONCEPT_WEIGHT, ge=0, lt=1
    )
    """The share of that guidance in a caption's score."""
    train_tokens: int = Field(default=80, ge=1)
    """Cut captions to this many tokens in training."""
    clean_text: bool = False
    """Train on captions in lower case, with no punctuation and with `number` for digits."""
    stop_on: str = "loss"
    """What picks the best epoch: `loss`, or the SPEC of a metric of greedy captions."""
    init: FinishedRun | None = None
    """@RUN: start from that run's model, with its encoder, decoder and vocabulary."""
    l2: float = Field(default=0.0, ge=0)
    """Add this times half the sum of the squared trained weights to the loss."""
    loss: Literal["cross-entropy", "scst"] = "cross-entropy"
    """`scst` is self-critical training: it raises the `reward` of the model in `init`."""
    reward: str = "rouge1"
    """The SPEC of the metric that `loss=scst` raises."""
    cross_entropy_share: float = Field(default=0.0, ge=0, lt=1)
    """With `loss=scst`, the share of the loss that is still cross-entropy."""

    @model_validator(mode="after")
    def _check_stage(self) -> Self:
        if self.candidates > self.beams and not self.samples:
            raise ValueError(
                f"candidates={self.candidates} needs as many beams, or top_k or top_p to sample"
            )
        if self.concepts is None and self.concept_weight != _CONCEPT_WEIGHT:
            raise ValueError("concept_weight needs a tagger: name its run with concepts=@RUN")
        if self.concepts is not None and self.samples:
            raise ValueError("concepts guides the search, so it cannot go with top_k or top_p")
        if self.concepts is not None and self.concepts.task != "concepts":
            raise ValueError(
                f"concepts needs a run of taggers, and {self.concepts} writes captions"
            )
        if self.loss == "scst" and self.init is None:
            raise ValueError("loss=scst refines a trained model: name its run with init=@RUN")
        if self.loss != "scst" and (self.cross_entropy_share or self.reward != "rouge1"):
            raise ValueError("reward and cross_entropy_share matter only with loss=scst")
        if self.init is not None and self.encoder is not None:
            raise ValueError("init brings its own encoder: give init or encoder, not both")
        return self

    @abstractmethod
    def view(self) -> View: ...

    @abstractmethod
    def decoder_class(self) -> "type[Decoder]": ...

    def models(self) -> list[str]:
        return self.backbone_models() if self.init is None else []

    def pretrained_models(self) -> list[PretrainedModel]:
        backbone = self.pretrained_backbone()
        return [replace(backbone, weights=self.init or backbone.weights)]

    def metrics(self) -> list[str]:
        return [self.stop_on] * (self.stop_on != "loss") + [self.reward] * (self.loss == "scst")

    def prepare(self, context: Context) -> None:
        from clefkit_plugins.captioners.neural import training as caption_training

        if self.concepts is not None:
            concept_names(self.concepts, context)
        caption_training.prepare(self, context)

    def fit(self, data: TrainingData, folder: Path, context: Context) -> None:
        from clefkit_plugins.captioners.neural import training as caption_training

        caption_training.fit(self, data, folder, context)

    def caption(
        self, images: Sequence[ImageFile], folder: Path, context: Context
    ) -> Iterable[list[str]]:
        from clefkit.nn import best_device
        from clefkit_plugins.captioners.neural.model import CaptionModel
        from clefkit_plugins.generation.dmmcs import ConceptGuide

        model = CaptionModel.load(self, folder).to(best_device()).eval()
        write = partial(
            model.write, images, self, context, candidates=self.candidates, seed=self.seed
        )
        if self.concepts is None:
            return write()
        guide = ConceptGuide(
            images,
            model.lexicon(),
            folder,
            self.concepts,
            context,
            weight=self.concept_weight,
            revision=self.revision,
        )
        return write(guide_of=guide.towards)
