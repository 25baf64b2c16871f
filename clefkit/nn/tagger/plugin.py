"""`TorchTagger`: a tagger made of one torch module. Only its methods import torch."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from numpy.typing import ArrayLike

from clefkit.api import ConceptGradients, Context, ImageFile, TrainingData
from clefkit.nn.tagger.options import TorchTaggerOptions


class TorchTagger(TorchTaggerOptions, ConceptGradients):
    """Define `make_network`, and clefkit trains, stores and runs that network."""

    def prepare(self, context: Context) -> None:
        from clefkit.nn.tagger import training

        training.find_init(self, context)

    def fit(self, data: TrainingData, folder: Path, context: Context) -> None:
        from clefkit.nn.tagger import training

        training.fit(self, data, folder, context)

    def score(
        self, images: Sequence[ImageFile], folder: Path, context: Context
    ) -> Iterable[ArrayLike]:
        from clefkit.nn.tagger import training

        return training.score(self, images, folder, context)

    def concept_maps(
        self, image: ImageFile, columns: Sequence[int], folder: Path, context: Context
    ) -> ArrayLike | None:
        from clefkit.nn.tagger import training

        return training.concept_maps(self, image, columns, folder, context)
