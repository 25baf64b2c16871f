"""`cnn-rnn`: Kaliosis et al., AUEB NLP Group at ImageCLEFmedical Caption 2023, 3.2.1.

It follows Show and Tell (Vinyals et al., 2015).
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from pydantic import Field

from clefkit.api import Citation, Context
from clefkit.nn import BackboneCaptioner
from clefkit_plugins.bibliography import AUEB_2023, works

if TYPE_CHECKING:
    from torch import nn

    from clefkit.nn import Decoder


class CnnRnn(BackboneCaptioner):
    """A word-level GRU on the cached features of a frozen backbone.

    The features set the GRU's first state, and are concatenated to its every input and output.
    Words outside the vocabulary are read as one unknown word, which is never written. On a GPU you
    can afford a higher `max_vocabulary`, or `none`. `init` keeps its run's whole vocabulary, and
    adds the new data's words. `min_count`, `max_vocabulary` and `dropout` carry over unless stated.

    Unlike AUEB's model, it standardises the features, ties the input and output embeddings, and
    repeats no trigram. The recipe `aueb-2023-captions` decodes as AUEB did.
    """

    name = "cnn-rnn"
    design = (*BackboneCaptioner.design, "embedding", "hidden")

    embedding: int = Field(default=256, ge=1, le=32_768)
    """The size of the word and image embeddings."""
    hidden: int = Field(default=256, ge=1, le=32_768)
    """The size of the GRU's hidden state."""
    dropout: float = Field(default=0.3, ge=0, lt=1)
    """Dropout on the image features, the word embeddings and the GRU's output."""

    freeze: bool = True
    pool_to: int | None = 1
    max_vocabulary: int | None = 2500  # The output layer then costs as much as the rest.
    epochs: int = 12
    lr: float = 2e-3
    clip_norm: float | None = 1.0
    beams: int = 3
    no_repeat_ngram: int = 3

    def citations(self) -> list[Citation]:
        return super().citations() + works(AUEB_2023, "cho2014gru")

    def make_decoder(self, shape: Sequence[int], vocabulary: Sequence[str]) -> "nn.Module":
        from clefkit_plugins.captioners.cnn_rnn_network import Gru

        return Gru(shape, len(vocabulary), self.embedding, self.hidden, self.dropout)

    def new_decoder(
        self, shape: Sequence[int], captions: Sequence[str], context: Context
    ) -> "Decoder":
        decoder = super().new_decoder(shape, captions, context)
        gru: Any = decoder.network
        end = decoder.vocabulary_info().end
        gru.learn_frequencies(
            [token for text in captions for token in (*decoder.encode(text), end)]
        )
        return decoder
