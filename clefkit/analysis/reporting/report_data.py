"""The inputs of a report's sections. A missing input raises `UnavailableError` with the reason."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, TypeVar

from clefkit.analysis.comparison.entries import Entry
from clefkit.analysis.comparison.significance import Resampling
from clefkit.analysis.reporting.modalities import modalities_in
from clefkit.analysis.reporting.run_models import RunModels
from clefkit.analysis.thumbnails import LARGE, SMALL, start_thumbnails
from clefkit.api import Concepts, Reporter, Task
from clefkit.data.discovery.folder import DataFolder
from clefkit.errors import UnavailableError
from clefkit.scoring.measure import Labels, Scores
from clefkit.tasks import TASKS

L = TypeVar("L")

# The page's weight grows with its pixels, so only this many of the worst images are large.
_LARGE_PICTURES = 1000


class ConceptCounts(NamedTuple):
    """For one concept and one system, numbers of images."""

    gold: int
    predicted: int
    correct: int

    @property
    def precision(self) -> float | None:
        return self.correct / self.predicted if self.predicted else None

    @property
    def recall(self) -> float | None:
        return self.correct / self.gold if self.gold else None


@dataclass(frozen=True, kw_only=True)
class ReportData:
    entries: Sequence[Entry]
    scores: Sequence[Scores]
    metric: str
    """The metric by which images are grouped and ranked."""
    labels: Labels | None
    folder: DataFolder | None
    why_no_data: str
    resampling: Resampling

    @property
    def task(self) -> Task:
        return self.scores[0].task

    @property
    def is_text(self) -> bool:
        return TASKS[self.task].label_is_text

    @property
    def reporter(self) -> Reporter:
        return self.entries[0].file.reporter

    @cached_property
    def models(self) -> RunModels:
        if self.folder is None:
            raise UnavailableError(f"It needs the training images. {self.why_no_data}")
        return RunModels(self.folder)

    def titled(self, system: str, title: str = "") -> str:
        """Return the title of a system's own table, which names it if there are several."""
        return ": ".join(filter(None, [system if self.entries[1:] else "", title]))

    @property
    def gold(self) -> Labels:
        if self.labels is None:
            raise UnavailableError(f"It needs the gold labels. {self.why_no_data}")
        return self.labels

    @cached_property
    def predictions(self) -> dict[str, Labels]:
        """Each system's labels for the scored images, which may be only one track's."""
        scored = self.scores[0].ids
        tables = {entry.name: entry.file.table.labels for entry in self.entries}
        return {name: {key: labels[key] for key in scored} for name, labels in tables.items()}

    @cached_property
    def values(self) -> dict[str, dict[str, float]]:
        """For each system, the value of `metric` on each image that the metric counts."""
        return {
            entry.name: {
                image_id: value
                for image_id, value in zip(self.gold, scores.per_image[self.metric], strict=True)
                if value is not None
            }
            for entry, scores in zip(self.entries, self.scores, strict=True)
        }

    @cached_property
    def concepts(self) -> dict[str, Concepts]:
        """The gold concepts of each scored image, whatever the task."""
        gold = self.gold
        if not self.is_text:
            return {image_id: tuple(label) for image_id, label in gold.items()}
        found: dict[str, Concepts] = {}
        for split in self._labelled_splits:
            found |= {key: cuis for key, cuis in self._concepts_of(split).items() if key in gold}
            if len(found) == len(gold):
                return found
        raise UnavailableError(
            f"It needs the images' concepts, and the data has none for {len(gold) - len(found):,}."
        )

    @cached_property
    def gold_modalities(self) -> dict[str, frozenset[str]]:
        return {image_id: modalities_in(label) for image_id, label in self.gold.items()}

    @cached_property
    def concept_counts(self) -> dict[str, dict[str, ConceptCounts]]:
        """By concept, the commonest in the gold labels first, and then by system."""
        gold = {key: set(cuis) for key, cuis in self.gold.items()}
        in_gold = Counter(cui for cuis in gold.values() for cui in cuis)
        predicted, correct = {}, {}
        for system, labels in self.predictions.items():
            predicted[system] = Counter(cui for key in gold for cui in set(labels[key]))
            correct[system] = Counter(cui for key in gold for cui in gold[key] & set(labels[key]))
        concepts = set(in_gold).union(*predicted.values())
        return {
            cui: {
                system: ConceptCounts(in_gold[cui], predicted[system][cui], correct[system][cui])
                for system in self.predictions
            }
            for cui in sorted(concepts, key=lambda cui: (-in_gold[cui], cui))
        }

    @cached_property
    def training_counts(self) -> Counter[str]:
        """How many images of the training set have each concept."""
        if not self._concepts_of("train"):
            raise UnavailableError("It needs the training set's concepts, and the data has none.")
        labels = self._unscored(self._concepts_of)
        return Counter(cui for cuis in labels.values() for cui in cuis)

    @cached_property
    def training_captions(self) -> list[str]:
        return list(map(str, self._unscored(self.folder.labels).values())) if self.folder else []

    def _unscored(self, labels_of: Callable[[str], Mapping[str, L]]) -> Mapping[str, L]:
        """Return train's labels, less the scored images that tune or the merged split draws."""
        is_merged = any(entry.run and entry.file.is_merged for entry in self.entries)
        if not is_merged and self.entries[0].file.split != "tune":
            return labels_of("train")  # Its IDs may be those of other images in valid.
        labels = {**labels_of("train"), **(labels_of("valid") if is_merged else {})}
        scored = set(self.scores[0].ids)
        return {key: label for key, label in labels.items() if key not in scored}

    @cached_property
    def names(self) -> Mapping[str, str]:
        return self.folder.concept_names() if self.folder else {}

    @cached_property
    def attributions(self) -> Mapping[str, str]:
        return self.folder.attributions() if self.folder else {}

    def name_of(self, cui: str) -> str:
        return self.names.get(cui) or cui

    @cached_property
    def thumbnails(self) -> tuple[int, Iterator[tuple[str, str | None]]]:
        """The number of scored images with a file, and their pictures, which asking starts."""
        first = next(iter(self.values.values()))
        worst_first = sorted(self.gold, key=lambda key: (first.get(key, 1), key))
        sides = dict.fromkeys(worst_first, SMALL) | dict.fromkeys(
            worst_first[:_LARGE_PICTURES], LARGE
        )
        files = self.image_files(worst_first)
        return len(files), start_thumbnails(files, sides)

    def image_files(self, ids: Sequence[str]) -> dict[str, Path]:
        found: dict[str, Path] = {}
        for split in (*self._labelled_splits, "test"):
            if self.folder is None or len(found) == len(set(ids)):
                break
            missing = (image_id for image_id in ids if image_id not in found)
            files = self.folder.images(split).paths(missing)
            found |= {image_id: paths[0] for image_id, paths in files.items()}
        return found

    @property
    def _labelled_splits(self) -> tuple[str, str]:
        """The scored images' own split first. The merged split draws them from both."""
        return ("train", "valid") if self.entries[0].file.split == "tune" else ("valid", "train")

    def _concepts_of(self, split: str) -> dict[str, Concepts]:
        labels = self._concepts_folder.labels(split)
        return {image_id: tuple(label) for image_id, label in labels.items()}

    @cached_property
    def _concepts_folder(self) -> DataFolder:
        if self.folder is None:
            raise UnavailableError(f"It needs the data set's concepts. {self.why_no_data}")
        return replace(self.folder, task="concepts") if self.is_text else self.folder
