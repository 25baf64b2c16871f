"""What the author of a `TorchTagger` sets and defines, which its training reads."""

from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from clefkit.api.records import Concepts, TrainingData
from clefkit.api.systems import Tagger
from clefkit.api.tagging import TaggerOptions
from clefkit.torch_plugins.image_input import ImageInputOptions

if TYPE_CHECKING:
    from torch import Tensor, nn


class TorchTaggerOptions(TaggerOptions, ImageInputOptions, Tagger):
    @abstractmethod
    def make_network(self, concepts: Concepts, pretrained: bool) -> "nn.Module":
        """Return a module that maps images to logits, with a column for each CUI of `concepts`.

        Its input is float32, images x 3 x `image_size` x `image_size`: RGB from 0 to 1, minus
        `pixel_mean`, divided by `pixel_std`. Fetch pretrained weights only if `pretrained` is true.
        It is false when stored weights will replace them: in prediction, and with `init`.
        """

    def make_loss(self, data: TrainingData) -> "Callable[[Tensor, Tensor], Tensor]":
        """Return a function or module from logits and targets to the batch's mean loss.

        Both are float32, images x concepts. The default is the loss that the option `loss` names.
        """
        from clefkit.nn.tagging.losses import concept_loss

        return partial(concept_loss, self)
