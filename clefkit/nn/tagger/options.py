"""What the author of a `TorchTagger` sets and defines, which its training reads."""

from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any

from clefkit.api.idle import replaces
from clefkit.api.init import init_member
from clefkit.api.records import Concepts, TrainingData
from clefkit.api.systems import Tagger
from clefkit.api.tagging import LOSS_OPTIONS, TaggerOptions
from clefkit.nn.image_input import IMAGENET, ImageInputOptions

if TYPE_CHECKING:
    from torch import Tensor, nn


class TorchTaggerOptions(TaggerOptions, ImageInputOptions, Tagger):
    def idle_options(self) -> dict[str, str]:
        own_loss = replaces(self, "make_loss", "concept_loss")
        keys = chain(["loss"], *LOSS_OPTIONS.values()) if own_loss else ()
        why = "has no effect, as the class's make_loss replaces the loss"
        return super().idle_options() | dict.fromkeys(keys, why)

    def carried_options(self) -> dict[str, Any]:
        """Carry the image options over, unless this class has defaults of its own for them."""
        if (start := init_member(self, lambda one: isinstance(one, TorchTaggerOptions))) is None:
            return {}
        earlier = start.plugin
        own = type(self).model_fields
        others = (ImageInputOptions.model_fields, type(earlier).model_fields)
        return {
            key: getattr(earlier, key)
            for key in ("image_size", *IMAGENET)
            if own[key].default in [fields[key].default for fields in others]
        }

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
