"""The `per-modality` tagger: a general `cnn` routes each image to its modality's specialist.

Kaliosis et al., AUEB NLP Group at ImageCLEFmedical Caption 2023, section 4.1.
"""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from clefkit.api import Context, ImageFile, TrainingData
from clefkit.nn import InitModel
from clefkit_plugins.taggers.neural import cnn, training
from clefkit_plugins.taggers.neural.options import ModalityOptions
from clefkit_plugins.taggers.neural.warm_start import find_init

_COLUMNS = "modalities.json"
_MIN_IMAGES = 10


def fit(options: ModalityOptions, data: TrainingData, folder: Path, context: Context) -> None:
    """Fit the general `cnn` in `folder`, where `encoder=@RUN` looks, and others in subfolders."""
    columns = training.modality_columns(options, data, context)
    subsets = {column: _images_with(data.concepts[column], data) for column in columns}
    # A final fit replays the first fit's `train` calls in order, so it needs the same specialists.
    trained = context.rehearsal.get(
        "specialists",
        [
            data.concepts[column]
            for column, subset in subsets.items()
            if len(subset.train) >= _MIN_IMAGES and subset.tune
        ],
    )
    context.note("  all modalities")
    start = find_init(options, context)
    cnn.fit(options, data, folder, context, start)
    for column, subset in subsets.items():
        cui = data.concepts[column]
        label = data.names.get(cui, cui)
        if cui in trained:
            context.note(f"  {label}: {len(subset.train):,} images")
            (specialist := _specialist_folder(folder, column)).mkdir()
            cnn.fit(options, subset, specialist, context, start and _specialist_in(start, cui))
        else:
            context.note(f"  {label}: too few images for a classifier of its own")
    context.record(specialists=trained)
    (folder / _COLUMNS).write_text(json.dumps(columns))


def score(
    options: ModalityOptions, images: Sequence[ImageFile], folder: Path, context: Context
) -> NDArray[np.float32]:
    columns = json.loads((folder / _COLUMNS).read_text())
    scores = np.stack(list(cnn.score(options, images, folder, context)))
    routes = route(scores[:, columns])
    for index, column in enumerate(columns):
        rows = np.flatnonzero(routes == index).tolist()
        specialist = _specialist_folder(folder, column)
        if rows and specialist.is_dir():
            routed = [images[row] for row in rows]
            scores[rows] = list(cnn.score(options, routed, specialist, context))
    return scores


def concept_maps(
    options: ModalityOptions,
    image: ImageFile,
    columns: Sequence[int],
    folder: Path,
    context: Context,
) -> NDArray[np.float32] | None:
    """Return the maps of the classifier that scores this image."""
    modalities = json.loads((folder / _COLUMNS).read_text())
    [index] = route(np.stack(list(cnn.score(options, [image], folder, context)))[:, modalities])
    if index < len(modalities) and (own := _specialist_folder(folder, modalities[index])).is_dir():
        folder = own
    return training.concept_maps(partial(cnn.load, options), image, columns, folder, context)


def route(modalities: NDArray[np.float32]) -> NDArray[np.intp]:
    """Return the index of each image's likeliest modality. One past the last means no modality."""
    likeliest: NDArray[np.intp] = np.column_stack([modalities, 1 - modalities.sum(1)]).argmax(1)
    return likeliest


def _images_with(cui: str, data: TrainingData) -> TrainingData:
    train, tune = ([one for one in part if cui in one.concepts] for part in (data.train, data.tune))
    return replace(data, train=train, tune=tune)


def _specialist_in(start: InitModel, cui: str) -> InitModel:
    """Return that model's specialist for a modality, or else its general `cnn`."""
    if cui not in start.concepts:
        return start
    folder = _specialist_folder(start.folder, start.concepts.index(cui))
    return replace(start, folder=folder) if folder.is_dir() else start


def _specialist_folder(folder: Path, column: int) -> Path:
    return folder / f"modality-{column}"
