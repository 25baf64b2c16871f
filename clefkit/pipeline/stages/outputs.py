"""Checks what a plugin yields, and stores it in a step's folder."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from pydantic_core import to_jsonable_python

from clefkit.api import (
    Concepts,
    ConceptScores,
    DecisionRule,
    ImageFile,
    Plugin,
    Predictions,
    Reporter,
    Task,
)
from clefkit.api.records import Label
from clefkit.api.returns import described, in_order, returned, wrong_return
from clefkit.errors import PluginError, brief_cause
from clefkit.tasks import TASKS

_CUI = re.compile(r"C[0-9]+")
_BUILT_IN_RULES = ("threshold", "top_k", "calibration")


@dataclass(frozen=True)
class Results:
    """What a plugin's method gave for some images. It is checked as it is written to a folder."""

    plugin: Plugin
    method: str
    given: Any
    images: Sequence[ImageFile]
    title: str
    """Of the progress bar."""
    reporter: Reporter

    def write_scores(self, folder: Path, concepts: Concepts) -> None:
        needed = f"for each image a row of scores from 0 to 1, for {len(concepts):,} concepts"
        values = np.empty((len(self.images), len(concepts)), dtype=np.float32)
        for at, row in enumerate(self._each(needed)):
            try:
                numbers = np.asarray(row)
            except (TypeError, ValueError, RuntimeError) as error:  # torch raises the last.
                gave = f"{described(row)} as a row, which NumPy cannot read ({brief_cause(error)}),"
                raise self._fault(gave, needed) from None
            if numbers.shape != (len(concepts),):
                size = f"{len(numbers):,} scores" if numbers.ndim == 1 else described(row)
                raise self._fault(f"{size} as the row of {self.images[at].id}", needed)
            try:
                values[at] = numbers
            except (TypeError, ValueError):
                values[at] = np.nan
        if not (values.min(initial=0) >= 0 and values.max(initial=1) <= 1):
            raise self._fault("scores that are not numbers from 0 to 1", needed)
        np.save(folder / "scores.npy", values)

    def write_labels(self, folder: Path, task: Task) -> None:
        if TASKS[task].label_is_text:
            needed = "for each image one caption, as a str"
            _write(folder, [self._caption(result, needed) for result in self._each(needed)])
        else:
            needed = "for each image a collection of CUIs, such as ('C0040405',)"
            _write(folder, [self._concepts(result, needed) for result in self._each(needed)])

    def write_candidates(self, folder: Path) -> None:
        needed = "for each image a caption as a str, or a list of them"
        lists = (some if isinstance(some, list | tuple) else [some] for some in self._each(needed))
        _write(folder, [[self._caption(text, needed) for text in some] or [""] for some in lists])

    def _each(self, needed: str) -> Iterator[Any]:
        """Yield the results under a progress bar. Fail unless there is one for each image."""
        count, total = 0, len(self.images)
        results = in_order(self.plugin, self.method, self.given, f"{needed}, in order")
        with self.reporter.progress(self.title, total) as advance:
            for count, result in enumerate(results, start=1):
                if count > total:
                    raise self._fault(f"more results than the {total:,} images", needed)
                yield result
                advance(1)
        if count < total:
            raise self._fault(f"{count:,} results for {total:,} images", needed)

    def _concepts(self, result: Any, needed: str) -> Concepts:
        is_scalar = isinstance(result, str) or getattr(result, "ndim", None) == 0
        if is_scalar or not isinstance(result, Iterable):
            raise self._fault(f"{described(result)} as an image's concepts", needed)
        cuis = list(result)
        for cui in cuis:
            if not isinstance(cui, str) or not _CUI.fullmatch(cui):
                raise self._fault(f"{described(cui)}, which is not a CUI,", needed)
        # A set's order changes between processes.
        return tuple(sorted(cuis) if isinstance(result, set | frozenset) else dict.fromkeys(cuis))

    def _caption(self, result: Any, needed: str) -> str:
        if not isinstance(result, str):
            raise self._fault(f"{described(result)} as a caption", needed)
        return " ".join(result.split())

    def _fault(self, gave: str, needed: str) -> PluginError:
        return wrong_return(self.plugin, self.method, gave, needed)


def checked_merge(plugin: Plugin, merged: ConceptScores) -> ConceptScores:
    """Check the type and the columns of what `merge` gave. `Results` checks its rows."""
    needed = "a ConceptScores, with CUIs as `concepts` and a row of `values` for each image"
    returned(plugin, "merge", merged, ConceptScores, needed)
    concepts = tuple(in_order(plugin, "merge", merged.concepts, needed))
    if not all(isinstance(cui, str) for cui in concepts):
        raise wrong_return(plugin, "merge", f"{described(concepts)} as `concepts`", needed)
    return replace(merged, concepts=concepts)


def checked_tuning(rule: DecisionRule, tuned: Mapping[str, Any]) -> dict[str, Any]:
    """Return what `tune` gave as JSON values, if `assign` can use them."""
    needed = "a dict of JSON values for `assign`"
    returned(rule, "tune", tuned, Mapping, needed)
    if type(rule).assign is DecisionRule.assign and tuned.keys().isdisjoint(_BUILT_IN_RULES):
        needed += ", which needs a 'threshold' or a 'top_k' unless you replace it too"
        raise wrong_return(rule, "tune", described(tuned), needed)
    try:
        return dict(to_jsonable_python(dict(tuned), fallback=lambda array: array.tolist()))
    except (AttributeError, TypeError, ValueError):
        raise wrong_return(rule, "tune", described(tuned), needed) from None


def read_scores(folders: Sequence[Path], concepts: Concepts) -> ConceptScores:
    parts = [np.asarray(np.load(folder / "scores.npy", mmap_mode="r")) for folder in folders]
    parts = parts or [np.empty((0, len(concepts)), dtype=np.float32)]
    return ConceptScores(concepts=concepts, values=np.vstack(parts) if parts[1:] else parts[0])


def read_concepts(folder: Path) -> Concepts:
    return tuple(json.loads((folder / "concepts.json").read_bytes()))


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
