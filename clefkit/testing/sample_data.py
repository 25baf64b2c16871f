"""The synthetic images, labels and drafts on which the conformance checks run a plugin."""

import hashlib
import io
import random
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from clefkit.api import ConceptScores, Example, ImageFile, Label, Predictions, Task, TrainingData
from clefkit.api.records import multi_hot
from clefkit.data.sample import CUIS, Case, draw_cases
from clefkit.tasks import TASKS

_TRAIN, _TUNE, _UNSEEN = 32, 8, 7
NAMES = {cui: name for name, cui in CUIS.items()}
_COLUMNS = tuple(sorted(CUIS.values()))


@cache
def cases() -> dict[str, Case]:
    return {case.id: case for case in draw_cases("train")[: 2 * (_TRAIN + _TUNE) + _UNSEEN]}


def label(image_id: str, task: Task) -> Label:
    case = cases()[image_id]
    return case.caption if TASKS[task].label_is_text else case.concepts


def unseen_images(folder: Path) -> list[ImageFile]:
    return [_write(image_id, folder) for image_id in list(cases())[-_UNSEEN:]]


def training_data(task: Task, folder: Path, *, other: bool = False) -> TrainingData:
    """Write one of two training sets, which share no image, into the folder."""
    start = _TRAIN + _TUNE if other else 0
    images = [_write(key, folder) for key in list(cases())[start : start + _TRAIN + _TUNE]]
    if TASKS[task].label_is_text:
        examples = [Example(**vars(image), caption=cases()[image.id].caption) for image in images]
        return TrainingData(train=examples[:_TRAIN], tune=examples[_TRAIN:])
    examples = [Example(**vars(image), concepts=cases()[image.id].concepts) for image in images]
    train, tune = examples[:_TRAIN], examples[_TRAIN:]
    return TrainingData(train=train, tune=tune, concepts=_COLUMNS, names=NAMES)


def drafts(images: Sequence[ImageFile], task: Task, member: int) -> Predictions[Any]:
    """Return noisy predictions for a member. Each depends only on the image and the member."""
    name = f"member #{member + 1}"
    rngs = [random.Random(f"{member} {image.id}") for image in images]
    if TASKS[task].label_is_text:
        captions = [case.caption for case in cases().values()]
        per_image = [
            tuple(rng.sample([cases()[image.id].caption, *rng.sample(captions, 3)], 3))
            for image, rng in zip(images, rngs, strict=True)
        ]
        firsts = [candidates[0] for candidates in per_image]
        return Predictions(name=name, images=images, labels=firsts, candidates=per_image)
    gold = multi_hot([cases()[image.id].concepts for image in images], _COLUMNS)
    noise = np.array([[rng.random() for _ in _COLUMNS] for rng in rngs])
    values = (0.35 * gold + 0.6 * noise).astype(np.float32)
    labels = [tuple(_COLUMNS[at] for at in np.argsort(-row) if row[at] > 0.5) for row in values]
    scores = ConceptScores(concepts=_COLUMNS, values=values)
    return Predictions(name=name, images=images, labels=labels, scores=scores)


def _write(image_id: str, folder: Path) -> ImageFile:
    content = _jpeg(image_id)
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{image_id}.jpg"
    path.write_bytes(content)
    return ImageFile(id=image_id, path=path, digest=hashlib.sha256(content).hexdigest())


@cache
def _jpeg(image_id: str) -> bytes:
    from clefkit.data.sample import draw_phantom  # An edition's checks need no Pillow.

    buffer = io.BytesIO()
    draw_phantom(cases()[image_id]).save(buffer, "JPEG", quality=90)
    return buffer.getvalue()
