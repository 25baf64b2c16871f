"""The CNN+FFNN tagger: Kaliosis et al., AUEB NLP Group at ImageCLEFmedical Caption 2023, 3.1.1."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Literal

from numpy.typing import ArrayLike
from pydantic import Field, PositiveInt

from clefkit.api import (
    Affects,
    BackboneOptions,
    Context,
    ImageFile,
    Tagger,
    TrainingData,
    TrainingOptions,
)


class Cnn(BackboneOptions, TrainingOptions, Tagger):
    """An image encoder, global pooling and a feed-forward head, trained on binary cross-entropy."""

    name = "cnn"

    freeze: bool = False
    """Train only the head. Features are then computed once, for all members on this backbone."""
    freeze_layers: int = Field(default=0, ge=0)
    """Keep this many of the backbone's first layers as they are, counting those with weights."""
    pooling: Literal["max", "mean", "gem"] = "gem"
    """How the feature map becomes one vector."""
    gem_power: float = Field(default=3.0, ge=1)
    """GeM's power: 1 is the mean, and a high one nears the maximum."""
    learn_gem_power: bool = False
    """Train GeM's power, starting from `gem_power`."""
    hidden: tuple[PositiveInt, ...] = (512,)
    """The widths of the head's hidden layers, such as 1024,512; `none` for a linear head."""
    dropout: float = Field(default=0.5, ge=0, lt=1)
    """Dropout before each layer of the head."""
    rotate: float = Field(default=0.0, ge=0, le=180)
    """Augment: turn training images by up to this many degrees."""
    crop: float = Field(default=1.0, gt=0, le=1)
    """Augment: crop training images at random, keeping at least this share of their area."""
    loss: Literal["bce", "asymmetric"] = "bce"
    """Binary cross-entropy, or the asymmetric loss, which discounts the easy absent concepts."""
    negative_focus: float = Field(default=4.0, ge=0)
    """Asymmetric loss: an absent concept counts by its probability to this power."""
    negative_clip: float = Field(default=0.05, ge=0, lt=1)
    """Asymmetric loss: this is first taken off an absent concept's probability."""
    stop_on: Literal["loss", "micro-f1"] = "loss"
    """What picks the best epoch on tune. Micro F1 is taken at each epoch's best threshold."""
    tta: Annotated[tuple[Literal["zoom", "rotate", "mirror"], ...], Affects.PREDICTION] = ()
    """Average the scores with those of these views, such as zoom,rotate. `mirror` swaps sides."""

    def models(self) -> list[str]:
        return self.backbone_models()

    def prepare(self, context: Context) -> None:
        from clefkit_plugins.taggers.neural import training as tagging

        tagging.prepare(self, context)

    def fit(self, data: TrainingData, folder: Path, context: Context) -> None:
        from clefkit_plugins.taggers.neural import cnn

        cnn.fit(self, data, folder, context)

    def score(
        self, images: Sequence[ImageFile], folder: Path, context: Context
    ) -> Iterable[ArrayLike]:
        from clefkit_plugins.taggers.neural import cnn

        return cnn.score(self, images, folder, context)


class EffNet(Cnn):
    """`cnn` on EfficientNet-B0, the best single tagger of the 2023 paper."""

    name = "effnet"
    backbone: str = "efficientnet_b0.ra_in1k"


class EffNetV2(Cnn):
    """`cnn` on EfficientNetV2-B0, a member of the union that won in 2023."""

    name = "effnet-v2"
    backbone: str = "tf_efficientnetv2_b0.in1k"


class DenseNet(Cnn):
    """`cnn` on DenseNet-121, a member of the union that won in 2023."""

    name = "densenet"
    backbone: str = "densenet121.ra_in1k"
