"""Checks what a plugin yields, and stores it in a step's folder."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from clefkit.api import Concepts, ConceptScores, ImageFile, Plugin, Predictions, Reporter, Task
from clefkit.api.records import Label
from clefkit.errors import ClefkitError
from clefkit.tasks import TASKS

T = TypeVar("T")

_CUI = re.compile(r"C[0-9]+")


def one_per_image(
    results: Iterable[T], images: Sequence[ImageFile], plugin: Plugin, title: str, log: Reporter
) -> Iterator[T]:
    """Yield the results under a progress bar. Fail unless there is one for each image."""
    count = 0
    with log.progress(title, len(images)) as advance:
        for count, result in enumerate(results, start=1):
            if count > len(images):
                raise _fault(plugin, f"gave more results than the {len(images):,} images")
            yield result
            advance(1)
    if count < len(images):
        raise _fault(plugin, f"gave {count:,} results for {len(images):,} images")


def write_scores(
    folder: Path, rows: Iterable[ArrayLike], images: int, concepts: Concepts, plugin: Plugin
) -> None:
    values = np.empty((images, len(concepts)), dtype=np.float32)
    for at, row in enumerate(rows):
        if np.shape(row) != (len(concepts),):
            raise _fault(
                plugin, f"gave a row of shape {np.shape(row)} for {len(concepts)} concepts"
            )
        values[at] = row
    if not (values.min(initial=0) >= 0 and values.max(initial=1) <= 1):
        raise _fault(plugin, "gave scores that are not numbers from 0 to 1")
    np.save(folder / "scores.npy", values)


def read_scores(folders: Sequence[Path], concepts: Concepts) -> ConceptScores:
    parts = [np.asarray(np.load(folder / "scores.npy", mmap_mode="r")) for folder in folders]
    parts = parts or [np.empty((0, len(concepts)), dtype=np.float32)]
    return ConceptScores(concepts=concepts, values=np.vstack(parts) if parts[1:] else parts[0])


def read_concepts(folder: Path) -> Concepts:
    return tuple(json.loads((folder / "concepts.json").read_bytes()))


def write_labels(folder: Path, results: Iterable[Any], task: Task, plugin: Plugin) -> None:
    check = _as_caption if TASKS[task].label_is_text else _as_concepts
    _write(folder, [check(result, plugin) for result in results])


def write_candidates(folder: Path, results: Iterable[Any], plugin: Plugin) -> None:
    per_image = (result if isinstance(result, list | tuple) else [result] for result in results)
    _write(
        folder,
        [[_as_caption(text, plugin) for text in candidates] or [""] for candidates in per_image],
    )


def read_labels(folders: Sequence[Path]) -> list[Label]:
    stored = (
        label for folder in folders for label in json.loads((folder / "labels.json").read_bytes())
    )
    return [label if isinstance(label, str) else tuple(label) for label in stored]


def concatenate(parts: Sequence[Predictions[Any]]) -> Predictions[Any]:
    """Concatenate one stage's predictions for several sets of images."""
    scores = [part.scores for part in parts if part.scores]
    same_concepts = len(scores) == len(parts) and len({part.concepts for part in scores}) == 1
    return Predictions(
        name=parts[0].name,
        images=[image for part in parts for image in part.images],
        labels=[label for part in parts for label in part.labels],
        scores=replace(scores[0], values=np.vstack([part.values for part in scores]))
        if same_concepts
        else None,
        candidates=[candidates for part in parts for candidates in part.candidates or ()] or None,
    )


def _write(folder: Path, labels: Sequence[Sequence[str]]) -> None:
    (folder / "labels.json").write_text(json.dumps(labels), encoding="ascii")


def _as_concepts(result: Any, plugin: Plugin) -> Concepts:
    if isinstance(result, str) or not isinstance(result, Iterable):
        raise _fault(plugin, f"gave {result!r} where a collection of CUIs is needed")
    cuis = list(result)
    for cui in cuis:
        if not isinstance(cui, str) or not _CUI.fullmatch(cui):
            raise _fault(plugin, f"gave {cui!r}, which is not a CUI")
    # A set's order changes between processes.
    return tuple(sorted(cuis) if isinstance(result, set | frozenset) else dict.fromkeys(cuis))


def _as_caption(result: Any, plugin: Plugin) -> str:
    if not isinstance(result, str):
        raise _fault(plugin, f"gave {result!r} where a caption is needed")
    return " ".join(result.split())


def _fault(plugin: Plugin, what: str) -> ClefkitError:
    return ClefkitError(f"The {plugin.kind} '{plugin.name}' {what}. This is a fault in the plugin.")
