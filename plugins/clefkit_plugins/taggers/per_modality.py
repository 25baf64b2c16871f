"""The `per-modality` tagger: a general `cnn` routes each image to its modality's specialist.

Kaliosis et al., AUEB NLP Group at ImageCLEFmedical Caption 2023, section 4.1. The general `cnn` is
in the model's folder, where `encoder=@RUN` looks, and each specialist is in a subfolder.
"""

import json
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike, NDArray

from clefkit.api import Context, ImageFile, TrainingData
from clefkit_plugins.taggers.cnn import Cnn
from clefkit_plugins.taggers.multitask import (
    USUAL_MODALITIES,
    Modalities,
    check_modalities,
    modality_columns,
)

if TYPE_CHECKING:
    from clefkit.nn import InitModel

_COLUMNS = "modalities.json"
_MIN_IMAGES = 10


class PerModality(Cnn):
    """A `cnn` for each modality, and a general one that routes images to them and tags the rest.

    It is from section 4.1 of Kaliosis et al. (2023). An image goes to the specialist of the
    modality that the general model finds likeliest. The general model keeps the image if "no
    modality", 1 minus the sum of the modalities' scores, is likelier, or if the modality has no
    specialist. A specialist needs ten training images and one in tune.

    With fine-tuning, it trains for about twice as long as `cnn`, and stores a backbone for each
    model. `encoder=@RUN` takes the general model's.
    """

    name = "per-modality"

    modalities: Modalities = USUAL_MODALITIES
    """The CUIs of the modalities. The default is X-ray, CT, MRI and ultrasound."""

    def fit(self, data: TrainingData, folder: Path, context: Context) -> None:
        check_modalities(self.name, self.modalities, data.concepts, context)
        columns = modality_columns(self.modalities, data.concepts)
        subsets = {cui: _images_with(cui, data) for cui in self.modalities if cui in data.concepts}
        enough = [cui for cui, own in subsets.items() if len(own.train) >= _MIN_IMAGES and own.tune]
        # A final fit replays the first fit's trainings in order, so it needs the same specialists.
        trained = context.rehearsal.get("specialists", enough)
        context.note("  all modalities")
        start = self.find_init(context)
        self.fit_from(start, data, folder, context)
        for column, (cui, subset) in zip(columns, subsets.items(), strict=True):
            label = data.names.get(cui, cui)
            if cui in trained:
                context.note(f"  {label}: {len(subset.train):,} images")
                (specialist := _specialist_folder(folder, column)).mkdir()
                self.fit_from(start and _specialist_in(start, cui), subset, specialist, context)
            else:
                context.note(f"  {label}: too few images for a classifier of its own")
        context.record(specialists=trained)
        (folder / _COLUMNS).write_text(json.dumps(columns))

    def score(
        self, images: Sequence[ImageFile], folder: Path, context: Context
    ) -> Iterable[ArrayLike]:
        scores = np.array(list(super().score(images, folder, context)))
        for specialist, rows in _specialists_for(scores, folder).items():
            scores[rows] = list(super().score([images[row] for row in rows], specialist, context))
        return scores

    def concept_maps(
        self, image: ImageFile, columns: Sequence[int], folder: Path, context: Context
    ) -> ArrayLike | None:
        """Return the maps of the classifier that scores this image."""
        scores = np.array(list(super().score([image], folder, context)))
        scorer = next(iter(_specialists_for(scores, folder)), folder)
        return super().concept_maps(image, columns, scorer, context)


def route(modalities: NDArray[np.float32]) -> NDArray[np.intp]:
    """Return the index of each image's likeliest modality. One past the last means no modality."""
    likeliest: NDArray[np.intp] = np.column_stack([modalities, 1 - modalities.sum(1)]).argmax(1)
    return likeliest


def _specialists_for(scores: NDArray[np.float32], folder: Path) -> dict[Path, list[int]]:
    """Return the rows that each specialist's folder is to score, given the general scores."""
    columns = json.loads((folder / _COLUMNS).read_text())
    routes = route(scores[:, columns])
    return {
        specialist: np.flatnonzero(routes == index).tolist()
        for index, column in enumerate(columns)
        if index in routes and (specialist := _specialist_folder(folder, column)).is_dir()
    }


def _images_with(cui: str, data: TrainingData) -> TrainingData:
    train = [example for example in data.train if cui in example.concepts]
    tune = [example for example in data.tune if cui in example.concepts]
    return replace(data, train=train, tune=tune)


def _specialist_in(start: "InitModel", cui: str) -> "InitModel":
    """Return that model's specialist for a modality, or else its general `cnn`."""
    if cui not in start.concepts:
        return start
    folder = _specialist_folder(start.folder, start.concepts.index(cui))
    return replace(start, folder=folder) if folder.is_dir() else start


def _specialist_folder(folder: Path, column: int) -> Path:
    return folder / f"modality-{column}"
