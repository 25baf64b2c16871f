"""What the author of a `TorchCaptioner` sets and defines, which its training reads."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Self

from pydantic import Field, model_validator

from clefkit.api.generation import DecodingOptions
from clefkit.api.plugin import Affects
from clefkit.api.systems import Captioner
from clefkit.api.training import TrainingOptions
from clefkit.nn.image_input import ImageInputOptions

if TYPE_CHECKING:
    from torch import nn


class TorchCaptionerOptions(DecodingOptions, TrainingOptions, ImageInputOptions, Captioner):
    min_count: int = Field(default=4, ge=1)
    """A word must occur this many times in the training captions to enter the vocabulary."""
    train_tokens: int = Field(default=80, ge=1)
    """Cut captions to this many tokens in training."""
    candidates: Annotated[int, Affects.PREDICTION] = Field(default=1, ge=1)
    """Offer this many beams or samples to an ensembler, best first."""

    @model_validator(mode="after")
    def _check_candidates(self) -> Self:
        self.check_candidates(self.candidates)
        return self

    @abstractmethod
    def make_network(self, vocabulary: Sequence[str], pretrained: bool) -> "nn.Module":
        """Return a module whose `forward(images, tokens)` gives each position's next-token logits.

        `images` is float32, captions x 3 x `image_size` x `image_size`: RGB from 0 to 1, minus
        `pixel_mean`, divided by `pixel_std`. `tokens` is int64, captions x length, and indexes
        `vocabulary`. Each row begins with the start token, 0, and is padded on the right with the
        end token, 1. The result is captions x length x `len(vocabulary)`, and a position's logits
        must not depend on later tokens.

        Decoding calls `forward` for every token, unless the module has a faster way to the same
        logits: `decode(encode(images), tokens)`, or a `clefkit.nn.Step` from `stepper(images)`.

        Fetch pretrained weights only if `pretrained` is true. It is false in prediction, when
        stored weights will replace them.
        """
