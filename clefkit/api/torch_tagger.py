"""`TorchTagger`: a tagger made of one torch module. Only its methods import torch."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from clefkit.api.context import Context
from clefkit.api.image_input import ImageInputOptions
from clefkit.api.records import Concepts, ImageFile, TrainingData
from clefkit.api.systems import Tagger
from clefkit.api.tagging import TaggerOptions

if TYPE_CHECKING:
    from numpy.typing import ArrayLike
    from torch import Tensor, nn


class TorchTagger(TaggerOptions, ImageInputOptions, Tagger):
    """Define `make_network`, and clefkit trains, stores and runs that network."""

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

    def prepare(self, context: Context) -> None:
        from clefkit.nn.tagging import torch_tagger

        torch_tagger.find_init(self, context)

    def fit(self, data: TrainingData, folder: Path, context: Context) -> None:
        from clefkit.nn.tagging import torch_tagger

        torch_tagger.fit(self, data, folder, context)

    def score(
        self, images: Sequence[ImageFile], folder: Path, context: Context
    ) -> Iterable["ArrayLike"]:
        from clefkit.nn.tagging import torch_tagger

        return torch_tagger.score(self, images, folder, context)
