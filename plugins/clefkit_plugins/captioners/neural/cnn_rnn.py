"""The CNN-RNN captioner: Kaliosis et al., AUEB NLP Group at ImageCLEFmedical Caption 2023, 3.2.1.

It follows Show and Tell (Vinyals et al., 2015).
"""

from typing import TYPE_CHECKING, Literal

from pydantic import Field

from clefkit_plugins.captioners.neural.plugins import TrainedCaptioner, View

if TYPE_CHECKING:
    from clefkit_plugins.captioners.neural.decoder import Decoder


class CnnRnn(TrainedCaptioner):
    """A GRU that writes word by word from the stored features of a frozen backbone."""

    name = "cnn-rnn"
    design = (*TrainedCaptioner.design, "pooling", "embedding", "hidden")

    pooling: Literal["max", "mean", "gem"] = "mean"
    """How the feature map becomes one vector."""
    embedding: int = Field(default=256, ge=1)
    """The width of the vectors of words and images."""
    hidden: int = Field(default=256, ge=1)
    """The width of the GRU."""
    dropout: float = Field(default=0.3, ge=0, lt=1)
    """Dropout on the features, the words and the GRU's output."""
    min_count: int = Field(default=4, ge=1)
    """The vocabulary holds the words that the training captions have at least this often."""

    epochs: int = 12
    lr: float = 2e-3
    clip_norm: float | None = 1.0
    beams: int = 3
    no_repeat_ngram: int = 3

    def view(self) -> View:
        return View(pooling=self.pooling)

    def decoder_class(self) -> "type[Decoder]":
        from clefkit_plugins.captioners.neural.gru import GruDecoder

        return GruDecoder
