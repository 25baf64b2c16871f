"""The `cnn` tagger and its presets: a feed-forward head with a sigmoid for each concept.

Kaliosis et al., AUEB NLP Group at ImageCLEFmedical Caption 2023, section 3.1.1 (CNN+FFNN).
"""

from collections import OrderedDict
from itertools import pairwise
from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from clefkit.api import Citation, Concepts
from clefkit.nn import BackboneTagger
from clefkit_plugins.bibliography import AUEB_2023, works

if TYPE_CHECKING:
    from torch import nn


class Cnn(BackboneTagger):
    """An image encoder, global pooling and a feed-forward head, trained on binary cross-entropy.

    It is section 3.1.1 of Kaliosis et al. (2023), with two additions: the output biases start at
    the constants with the least loss, which for `bce` give the base rates, and frozen features are
    standardised. Augmentation is off by default, as the paper found no gain from it.
    """

    name = "cnn"
    head_options = (*BackboneTagger.head_options, "hidden")

    hidden: tuple[Annotated[int, Field(ge=1, le=32_768)], ...] = Field((512,), max_length=100)
    """The widths of the head's hidden layers, such as 1024,512; `none` for a linear head."""
    dropout: float = Field(default=0.5, ge=0, lt=1)
    """Dropout before each layer of the head."""

    def citations(self) -> list[Citation]:
        return super().citations() + works(AUEB_2023)

    def make_head(self, width: int, concepts: Concepts) -> "nn.Module":
        from torch import nn  # Not at the top, so that listing plugins loads no torch.

        hidden, output = self.feed_forward(width, len(concepts))
        return nn.Sequential(OrderedDict(hidden=hidden, output=output))

    def feed_forward(self, inputs: int, outputs: int) -> "nn.Sequential":
        """Return an MLP in two parts: its hidden layers, and its output layer."""
        from torch import nn

        widths = (inputs, *self.hidden)
        hidden = nn.Sequential(nn.Dropout(self.dropout))
        for n_in, n_out in pairwise(widths):
            hidden.extend([nn.Linear(n_in, n_out), nn.ReLU(), nn.Dropout(self.dropout)])
        return nn.Sequential(hidden, nn.Linear(widths[-1], outputs))


class EffNet(Cnn):
    """`cnn` on EfficientNet-B0, the best single tagger of the 2023 paper."""

    name = "effnet"
    backbone: str = "efficientnet_b0.ra_in1k"


class EffNetV2(Cnn):
    """`cnn` on EfficientNetV2-B0, a member of the union that won in 2023.

    It runs at 192 px, the size of its pretraining. For timm's test size, give `image_size=224`.
    """

    name = "effnet-v2"
    backbone: str = "tf_efficientnetv2_b0.in1k"


class DenseNet(Cnn):
    """`cnn` on DenseNet-121, a member of the union that won in 2023."""

    name = "densenet"
    backbone: str = "densenet121.ra_in1k"
