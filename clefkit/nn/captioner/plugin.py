"""`TorchCaptioner`: a captioner made of one torch module. Only its methods import torch."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from clefkit.api import Context, ImageFile, TrainingData
from clefkit.nn.captioner.options import TorchCaptionerOptions


class TorchCaptioner(TorchCaptionerOptions):
    """Define `make_network`, and clefkit trains, stores and decodes that network."""

    def fit(self, data: TrainingData, folder: Path, context: Context) -> None:
        from clefkit.nn.captioner import training

        training.fit(self, data, folder, context)

    def caption(
        self, images: Sequence[ImageFile], folder: Path, context: Context
    ) -> Iterable[list[str]]:
        from clefkit.nn.captioner import training

        return training.caption(self, images, folder, context)
