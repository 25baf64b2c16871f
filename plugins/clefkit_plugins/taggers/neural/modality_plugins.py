"""Taggers that treat the modality apart: Kaliosis et al., AUEB at ImageCLEFmedical Caption 2023."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from numpy.typing import ArrayLike
from pydantic import Field, field_validator

from clefkit.api import Context, ImageFile, TrainingData, UsageError
from clefkit_plugins.taggers.neural.plugins import Cnn


class ModalCnn(Cnn):
    modalities: tuple[str, ...] = Field(
        default=("C1306645", "C0040405", "C0024485", "C0041618"), min_length=1
    )
    """The CUIs of the modalities. The default is X-ray, CT, MRI and ultrasound."""

    @field_validator("modalities")
    @classmethod
    def _check_modalities(cls, modalities: tuple[str, ...]) -> tuple[str, ...]:
        if len(set(modalities)) < len(modalities):
            raise ValueError("name each modality once")
        return modalities

    def _modality_columns(self, data: TrainingData, context: Context) -> list[int]:
        absent = ", ".join(cui for cui in self.modalities if cui not in data.concepts)
        columns = [data.concepts.index(cui) for cui in self.modalities if cui in data.concepts]
        if not columns:
            raise UsageError(
                f"'{self.name}' needs modalities, but the training data has none of {absent}. "
                "Name this data set's with modalities=CUI,CUI."
            )
        if absent:
            context.warn(f"'{self.name}' leaves out the modalities that the data lacks: {absent}.")
        return columns


class Multitask(ModalCnn):
    """One backbone under two heads: a softmax over the modalities, and sigmoids over the rest."""

    name = "multitask"

    warmup_steps: int = 50
    modality_weight: float = Field(default=0.5, gt=0, lt=1)
    """The modality head's share of the loss."""
    weight_step: float = Field(default=0.0, ge=0, lt=1)
    """Adapt that share after each epoch by this fraction, such as 0.1; 0 keeps it fixed."""

    def fit(self, data: TrainingData, folder: Path, context: Context) -> None:
        from clefkit_plugins.taggers.neural import multitask

        multitask.fit(self, self._modality_columns(data, context), data, folder, context)

    def score(
        self, images: Sequence[ImageFile], folder: Path, context: Context
    ) -> Iterable[ArrayLike]:
        from clefkit_plugins.taggers.neural import multitask

        return multitask.score(self, images, folder, context)


class PerModality(ModalCnn):
    """A `cnn` for each modality, and a general one that routes to them and tags the rest."""

    name = "per-modality"

    def fit(self, data: TrainingData, folder: Path, context: Context) -> None:
        from clefkit_plugins.taggers.neural import per_modality

        per_modality.fit(self, self._modality_columns(data, context), data, folder, context)

    def score(
        self, images: Sequence[ImageFile], folder: Path, context: Context
    ) -> Iterable[ArrayLike]:
        from clefkit_plugins.taggers.neural import per_modality

        return per_modality.score(self, images, folder, context)
