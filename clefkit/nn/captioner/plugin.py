"""The base classes of trained captioners. Only their methods import torch."""

import json
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Never, Self, final

from numpy.typing import ArrayLike
from pydantic import Field, TypeAdapter, model_validator

from clefkit.api import (
    BackboneOptions,
    Captioner,
    Context,
    Example,
    GuidanceOptions,
    ImageFile,
    PhraseGradients,
    Plugin,
    PoolingKind,
    PretrainedModel,
    RewardOptions,
    TrainingData,
    UsageError,
    backbone_names,
    clean_caption,
    concept_names,
    fetch_metrics,
    fitted_options,
    init_member,
    require_init,
)
from clefkit.api.plugin import inherited_options
from clefkit.api.returns import returned
from clefkit.api.runs import authors_options
from clefkit.api.training import (
    IMAGENET,
    Brightness,
    Contrast,
    Crop,
    InputSize,
    PixelMean,
    PixelStd,
    Rotation,
    augmentation_of,
)

if TYPE_CHECKING:
    from torch import nn

    from clefkit.nn.captioner.model import CaptionModel, Decoder

_DESIGN = "design.json"


class TorchCaptioner(GuidanceOptions, RewardOptions, PhraseGradients, Captioner):
    """A captioner that trains, stores and decodes the module of its `make_network`.

    The loss is the cross-entropy per token, and the epoch with the lowest loss on tune is kept,
    unless `loss` or `stop_on` says otherwise. The state dict is stored as safetensors, and weights
    may be tied.

    - Decoding is greedy by default, and a change to it trains nothing. So size no layer by
      `max_tokens` or another decoding option.
    - `init=@RUN` carries over that run's image options, `clean_text`, `min_count`, `max_vocabulary`
      and your own fields. New words get a row in each tensor that has one for every word.
    - Guidance by `concepts` compares words by the module's `nn.Embedding`, or else by its first
      matrix with a row for each word. It needs the training captions, so the fitted model stores
      them.
    - Freezing a part and the pixel statistics work as in `TorchTagger`.
    """

    image_size: InputSize = 224
    pixel_mean: PixelMean = "auto"
    pixel_std: PixelStd = "auto"
    min_count: int = Field(default=4, ge=1, le=1_000_000)
    """A word must occur this many times in the training captions to enter the vocabulary."""
    max_vocabulary: int | None = Field(default=10_000, ge=10, le=1_000_000)
    """Keep only this many of those words, the commonest: each adds to the cost of every token."""
    clean_text: bool = False
    """Train on captions in lower case, with no punctuation and with `number` for digits."""
    l2: float = Field(default=0.0, ge=0)
    """An L2 penalty: add this times half the sum of the squared trained weights to the loss."""
    rotate: Rotation = 0.0
    crop: Crop = 1.0
    brightness: Brightness = 0.0
    contrast: Contrast = 0.0

    @abstractmethod
    def make_network(self, vocabulary: Sequence[str], pretrained: bool) -> "nn.Module":
        """Return a module whose `forward(images, tokens)` gives each position's next-token logits.

        - `vocabulary` has each token's text. 0 is the start token, 1 the end token and 2 the
          unknown word. Words and punctuation marks follow.
        - `images` is float32, captions x 3 x `image_size` x `image_size`: RGB, stretched to a
          square and scaled from 0 to 1, minus `pixel_mean`, divided by `pixel_std`.
        - `tokens` is int64, captions x length. Each row begins with the start token, and is padded
          on the right with the end token, so a causal model needs no padding mask. The length is at
          most `train_tokens` + 1 in training, and `max_tokens` in decoding.
        - The result is captions x length x `len(vocabulary)`. A position's logits must not depend
          on later tokens. `forward` runs on the module's device, under autocast.

        Decoding calls `forward` for every token, unless the module has a faster way to the same
        logits: `decode(encode(images), tokens)`, where `encode` returns one tensor whose first axis
        is the images, or a `clefkit.nn.Step` from `stepper(images)`. Training always calls
        `forward`.

        This is called before training, and again before prediction. Fetch pretrained weights only
        if `pretrained` is true. It is false when stored weights will replace them: in prediction,
        and with `init`.

        Before training, clefkit tries the module on two random images. It refuses a failure on the
        longest caption, another shape, probabilities, and weights that get no gradient. It also
        refuses logits that are random in evaluation mode, depend on other captions or later tokens,
        or differ token by token. It looks for those again after the first epoch. A trained module
        that ignores the image gets a warning.
        """

    @model_validator(mode="after")
    def _check_start(self) -> Self:
        self.check_trained_start()
        return self

    def carried_options(self) -> dict[str, Any]:
        """Return the options of `init`'s captioner that shaped its network and its vocabulary."""
        if (start := init_member(self, self._can_start_from)) is None:
            return {}
        words = ["clean_text", "min_count", "max_vocabulary"]
        carried = fitted_options(start.plugin, ["image_size", *IMAGENET, *words])
        base = BackboneCaptioner if isinstance(self, BackboneCaptioner) else TorchCaptioner
        is_same = start.plugin.name == self.name
        return carried | (authors_options(start.plugin, base) if is_same else {})

    def metrics(self) -> Sequence[str]:
        return self.training_metrics()

    def stores_captions(self) -> bool:
        return True  # Guidance by `concepts` needs them, and may be asked for after the fit.

    def prepare(self, context: Context) -> None:
        if (tagger := inherited_options(self).concepts) is not None:
            concept_names(tagger, context)
        fetch_metrics(self.training_metrics(), context)
        require_init(self, self._can_start_from, context)

    def fit(self, data: TrainingData, folder: Path, context: Context) -> None:
        from clefkit.nn.captioner import training

        start = require_init(self, self._can_start_from, context)
        training.fit(self, start.folder if start else None, data, folder, context)

    def caption(
        self, images: Sequence[ImageFile], folder: Path, context: Context
    ) -> Iterable[list[str]]:
        return self._loaded(folder, context).caption(images, folder, context)

    def phrase_probabilities(
        self,
        images: Sequence[ImageFile],
        caption: str,
        spans: Sequence[tuple[int, int]],
        folder: Path,
        context: Context,
    ) -> ArrayLike:
        from clefkit.nn.captioner.phrases import phrase_probabilities

        return phrase_probabilities(self._loaded(folder, context), images, caption, spans, context)

    def phrase_maps(
        self,
        image: ImageFile,
        caption: str,
        spans: Sequence[tuple[int, int]],
        folder: Path,
        context: Context,
    ) -> ArrayLike | None:
        from clefkit.nn.captioner.phrases import phrase_maps

        return phrase_maps(self._loaded(folder, context), image, caption, spans, context)

    def target_text(self, caption: str) -> str:
        """Return a caption as the network learns to write it."""
        return " ".join((clean_caption(caption) if self.clean_text else caption).split())

    def _can_start_from(self, other: Plugin) -> bool:
        return isinstance(other, TorchCaptioner) and not isinstance(other, BackboneCaptioner)

    def _new_model(
        self, images: Sequence[Example], captions: Sequence[str], context: Context
    ) -> "CaptionModel":
        from clefkit.nn.captioner.encoder import PixelEncoder
        from clefkit.nn.captioner.model import CaptionModel
        from clefkit.nn.captioner.words import WordDecoder

        options = inherited_options(self)
        decoder = WordDecoder.new(options, self.make_network, captions)
        return CaptionModel(options, PixelEncoder(options), decoder)

    def _load_model(self, folder: Path) -> "CaptionModel":
        from clefkit.nn.captioner.encoder import PixelEncoder
        from clefkit.nn.captioner.model import CaptionModel
        from clefkit.nn.captioner.words import WordDecoder

        options = inherited_options(self)
        decoder = WordDecoder.load(options, self.make_network, folder)
        return CaptionModel(options, PixelEncoder(options), decoder)

    def _loaded(self, folder: Path, context: Context) -> "CaptionModel":
        """Return the fitted model on the device. It is loaded once for each split."""
        from clefkit.nn.device import best_device

        return context.load_once(
            str(folder), lambda: self._load_model(folder).to(best_device()).eval()
        )


class BackboneCaptioner(BackboneOptions, TorchCaptioner):
    """A captioner that feeds the module of its `make_decoder` with any backbone's features.

    A frozen backbone's features are standardised, cached, and shared with other captioners and the
    taggers. The bundled `encoder-decoder` shows `new_decoder` and `load_decoder`, for a tokenizer
    of your own.
    """

    design: ClassVar[tuple[str, ...]] = (
        *("backbone", "image_size", "short_side"),
        *("pooling", "pool_to", "clean_text"),
    )
    """The options that are stored with the model, and that `init` fixes. Add your layer sizes."""

    # A backbone has pixel statistics of its own, so these are no options here.
    pixel_mean: ClassVar[Literal["auto"]] = "auto"  # type: ignore[misc]
    pixel_std: ClassVar[Literal["auto"]] = "auto"  # type: ignore[misc]

    freeze: bool = False
    """Do not train the backbone. Its output is then cached, if there is no augmentation."""
    pool_to: int | None = Field(default=None, ge=1, le=1_000)
    """Pool the patch grid to this many patches on each side; 1 is the cheapest."""
    pooling: PoolingKind = "auto"
    """For pool_to=1, the image's vector. `auto` is the model's `own` embedding, or else `mean`."""
    short_side: int | None = Field(default=None, ge=16, le=8_192)
    """Scale the shorter side to this many px, and crop: at random in training, else centrally."""

    def make_decoder(self, shape: Sequence[int], vocabulary: Sequence[str]) -> "nn.Module":
        """Return a module whose `forward(features, tokens)` gives next-token logits.

        `features` is float32, captions x vectors x channels, and `shape` is the last two. All else
        is as for `TorchCaptioner.make_network`, and `stepper(features)` makes decoding faster.
        """
        raise UsageError(f"'{self.name}' must define make_decoder.")

    def new_decoder(
        self, shape: Sequence[int], captions: Sequence[str], context: Context
    ) -> "Decoder":
        """Return an untrained `Decoder` for these captions. The default wraps `make_decoder`.

        For a tokenizer of your own, replace this and `load_decoder`.
        """
        from clefkit.nn.captioner.words import WordDecoder

        return WordDecoder.new(
            self, lambda words, _: self.make_decoder(shape, words), captions, shape
        )

    def load_decoder(self, shape: Sequence[int], folder: Path) -> "Decoder":
        """Return the `Decoder` that was saved in a folder."""
        from clefkit.nn.captioner.words import WordDecoder

        return WordDecoder.load(
            self, lambda words, _: self.make_decoder(shape, words), folder, shape
        )

    @final
    def make_network(self, vocabulary: Sequence[str], pretrained: bool) -> Never:
        raise TypeError("A BackboneCaptioner's network is its backbone and `make_decoder`.")

    @property
    def caches_features(self) -> bool:
        """Whether an image gives the same features in every epoch, so that they are cached."""
        return (
            self.freeze and not augmentation_of(inherited_options(self)) and self.short_side is None
        )

    @model_validator(mode="after")
    def _check_features(self) -> Self:
        names = backbone_names(self.backbone, self.init or self.encoder or self.weights)
        if (len(names) > 1 or self.embeddings) and not (self.caches_features and self.pool_to == 1):
            several = f"backbone={self.backbone} names several backbones, which"
            raise ValueError(
                f"{'embeddings' if self.embeddings else several} give only pooled, frozen "
                "features: set freeze=true,pool_to=1,rotate=0,short_side=none and no other "
                "augmentation, or name one backbone"
            )
        return self

    def idle_options(self) -> dict[str, str]:
        idle = super().idle_options()
        if self.pool_to != 1:
            idle["pooling"] = "matters only with pool_to=1"
        if self.freeze:
            idle["backbone_lr"] = "needs a backbone that is trained, not a frozen one"
        if self.init:
            why = f"has no effect with init={self.init}, which brings its own model"
            idle |= dict.fromkeys((*self.design, "weights", "encoder", "embeddings"), why)
        return idle

    def carried_options(self) -> dict[str, Any]:
        if (start := init_member(self, self._can_start_from)) is None:
            return super().carried_options()
        carried = TorchCaptioner.carried_options(self) | fitted_options(start.plugin, ["weights"])
        carried |= self._stored_design(start.folder)
        kinds = {self.pooling, carried.get("pooling")}
        if "pooling" in self.model_fields_set and len(kinds) > 1 and "auto" in kinds:
            from clefkit.nn import Pooling, kept_encoder

            found = Pooling("auto").kinds_in(kept_encoder(start.folder))
            if kinds == {"auto", *found}:  # Two names for the same pooling.
                carried["pooling"] = self.pooling
        return carried

    def models(self) -> Sequence[PretrainedModel]:
        return self.stated_backbone(weights=self.init or self.encoder or self.weights)

    def prepare(self, context: Context) -> None:
        from clefkit.nn.captioner.encoder import fetch_checked_backbone

        super().prepare(context)
        if self.init is None:
            fetch_checked_backbone(self, context)

    def _store_design(self, folder: Path) -> None:
        design = self.model_dump_json(include=set(self.design))
        (folder / _DESIGN).write_text(design, encoding="utf-8")

    def _stored_design(self, folder: Path) -> dict[str, Any]:
        fields = type(self).model_fields
        return {
            key: TypeAdapter(fields[key].rebuild_annotation()).validate_python(value)
            for key, value in json.loads((folder / _DESIGN).read_bytes()).items()
        }

    def _can_start_from(self, other: Plugin) -> bool:
        return isinstance(other, BackboneCaptioner) and other.design == self.design

    def _new_model(
        self, images: Sequence[Example], captions: Sequence[str], context: Context
    ) -> "CaptionModel":
        from clefkit.nn.captioner.encoder import BackboneEncoder
        from clefkit.nn.captioner.model import CaptionModel

        options = inherited_options(self)
        encoder = BackboneEncoder.new(options, images, context)
        decoder = self.new_decoder(encoder.shape, captions, context)
        return CaptionModel(options, encoder, self._require_decoder("new_decoder", decoder))

    def _load_model(self, folder: Path) -> "CaptionModel":
        from clefkit.nn.captioner.encoder import BackboneEncoder
        from clefkit.nn.captioner.model import CaptionModel

        built = self.model_copy(update=self._stored_design(folder))
        options = inherited_options(built)
        encoder = BackboneEncoder.load(options, folder)
        decoder = built.load_decoder(encoder.shape, folder)
        return CaptionModel(options, encoder, self._require_decoder("load_decoder", decoder))

    def _require_decoder(self, method: str, decoder: "Decoder") -> "Decoder":
        from clefkit.nn.captioner.model import Decoder

        return returned(self, method, decoder, Decoder, "a clefkit.nn.Decoder")
