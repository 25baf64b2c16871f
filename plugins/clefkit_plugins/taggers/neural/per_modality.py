"""The classifiers of the `per-modality` tagger, and the routing between them."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from clefkit.api import Context, ImageFile, TrainingData
from clefkit_plugins.taggers.neural import cnn

if TYPE_CHECKING:
    from clefkit_plugins.taggers.neural.plugins import Cnn

_COLUMNS = "modalities.json"
_LEAST_IMAGES = 10


def fit(
    options: Cnn, columns: Sequence[int], data: TrainingData, folder: Path, context: Context
) -> None:
    """Fit the general classifier in `folder`, where `encoder=@RUN` looks, and the rest below."""
    parts = {column: _having(data.concepts[column], data) for column in columns}
    # A final fit repeats the first one's trainings in turn, so it needs the same specialists.
    trained = context.rehearsal.get(
        "specialists",
        [
            data.concepts[column]
            for column, part in parts.items()
            if len(part.train) >= _LEAST_IMAGES and part.tune
        ],
    )
    context.note("  all modalities")
    cnn.fit(options, data, folder, context)
    for column, part in parts.items():
        cui = data.concepts[column]
        label = data.names.get(cui, cui)
        if cui in trained:
            context.note(f"  {label}: {len(part.train):,} images")
            _specialist(folder, column).mkdir()
            cnn.fit(options, part, _specialist(folder, column), context)
        else:
            context.warn(
                f"The modality {label} has too few images for a classifier of its own "
                f"({_LEAST_IMAGES} in train, one in tune), so the general one tags it."
            )
    context.record(specialists=trained)
    (folder / _COLUMNS).write_text(json.dumps(columns))


def score(
    options: Cnn, images: Sequence[ImageFile], folder: Path, context: Context
) -> NDArray[np.float32]:
    columns = json.loads((folder / _COLUMNS).read_text())
    scores = np.stack(list(cnn.score(options, images, folder, context)))
    routes = route(scores[:, columns])
    for index, column in enumerate(columns):
        rows = np.flatnonzero(routes == index).tolist()
        if rows and _specialist(folder, column).is_dir():
            routed = [images[row] for row in rows]
            scores[rows] = list(cnn.score(options, routed, _specialist(folder, column), context))
    return scores


def route(modalities: NDArray[np.float32]) -> NDArray[np.intp]:
    """Return each image's likeliest modality, or their number where none is likelier still."""
    likeliest: NDArray[np.intp] = np.column_stack([modalities, 1 - modalities.sum(1)]).argmax(1)
    return likeliest


def _having(cui: str, data: TrainingData) -> TrainingData:
    train, tune = ([one for one in part if cui in one.concepts] for part in (data.train, data.tune))
    return replace(data, train=train, tune=tune)


def _specialist(folder: Path, column: int) -> Path:
    return folder / f"modality-{column}"
