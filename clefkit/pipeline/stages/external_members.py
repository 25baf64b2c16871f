"""Members that were made elsewhere: `@RUN`, and files of labels or scores as `@FILE,FILE`."""

import copy
import json
from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from importlib.metadata import version
from itertools import compress
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar

import numpy as np

from clefkit.api import (
    ConceptScores,
    Context,
    DecisionRule,
    FinishedRun,
    ImageFile,
    Label,
    Predictions,
    Task,
    TrainingData,
)
from clefkit.api.decisions import rule_options
from clefkit.api.systems import System
from clefkit.data.arrays import unique_rows
from clefkit.data.ids import first_few
from clefkit.data.scores_file import ImageScores, read_scores
from clefkit.data.tables.wide import read_candidates
from clefkit.errors import ClefkitError, MissingRowsError
from clefkit.loader.spec import format_value
from clefkit.pipeline.stages.fit_data import FitData
from clefkit.pipeline.stages.keys import images_key
from clefkit.pipeline.stages.kinds import DecidingStage, Scored, is_fixed
from clefkit.pipeline.stages.stage import Output, Stage
from clefkit.store.files import write_json
from clefkit.store.keys import digest
from clefkit.store.runs import (
    MANIFEST,
    SUBMISSION_TABLE,
    SUBMISSION_ZIP,
    TUNE_PREDICTIONS,
    VALID_PREDICTIONS,
)
from clefkit.store.steps import StepCache

TUNE_ADVICE = (
    "`clefkit data split` lists the tune images: train without them, and predict for them too. "
    "For a model that was trained on the lists of clefkit 0.1, pass --set split.groups=pixels."
)
_ROWS, _CANDIDATES = "rows.json", "candidates.json"

_INDEX, _SCORES = "index.json", "scores.npy"
_LISTS = ("ids", "concepts", "trained_on")


class RunMember(System):
    kind = "run"
    name = "run"
    tasks = ("concepts", "captions")

    run: FinishedRun

    def stores_captions(self) -> bool:
        return False

    def __str__(self) -> str:
        return str(self.run)


class FileMember(System):
    kind = "file"
    name = "file"
    tasks: ClassVar[tuple[Task, ...]] = ("concepts", "captions")

    files: tuple[Path, ...]
    encoding: str | None = None

    def stores_captions(self) -> bool:
        return False

    def __str__(self) -> str:
        return "@" + ",".join(map(str, self.files))


class ScoresMember(DecisionRule, FileMember):
    name = "scores"
    tasks = ("concepts",)

    def __str__(self) -> str:
        rule = (f"{key}={format_value(value)}" for key, value in rule_options(self).items())
        return f"{FileMember.__str__(self)}:{','.join(rule)}"


EXTERNAL_MEMBERS: Mapping[tuple[str, str], type[System]] = {
    (cls.kind, cls.name): cls for cls in (RunMember, FileMember, ScoresMember)
}

B = TypeVar("B", bound=RunMember | FileMember)
F = TypeVar("F", bound=FileMember)


class _ExternalStage(Stage[B]):
    def _package(self) -> tuple[str, str]:
        return "clefkit", version("clefkit")

    def _output(self, source: str, predictions: Predictions[Any]) -> Output:
        named = replace(predictions, name=self.label)
        return Output(digest([source, images_key(predictions.images)]), named)


class RunStage(_ExternalStage[RunMember]):
    def predict(self, images: Sequence[ImageFile], inputs: Sequence[Output]) -> Output:
        found = self.plugin.run.predict(images)
        # The same run gives other captions once a server has answered what it left blank.
        source = digest([self.plugin.run.fingerprint, found.labels, found.candidates])
        return self._output(source, found)

    def _fit_plugin(
        self, data: TrainingData, inputs: Sequence[Predictions[Any]], folder: Path, step: Context
    ) -> None:
        """Do nothing, as the run is already fitted."""


class StageOfFiles(_ExternalStage[F]):
    """Its fit stores a copy of the rows, so that the run works after the files are deleted."""

    image_ids: Collection[str] = ()
    """The data's IDs, by which a file's header and its column of IDs are known."""

    @property
    @abstractmethod
    def _rows(self) -> Mapping[str, object]: ...

    @property
    def is_outside(self) -> bool:
        """Whether it may have seen any label. A run's own `run.csv` and upload have not."""
        own = (TUNE_PREDICTIONS, VALID_PREDICTIONS, SUBMISSION_TABLE, SUBMISSION_ZIP)
        files = self.plugin.files
        return not all(file.name in own and file.with_name(MANIFEST).is_file() for file in files)

    @abstractmethod
    def stated_labels(self, images: Sequence[ImageFile]) -> dict[str, Label]:
        """Return, by ID, the labels that the files state for these images without any rule."""

    @property
    def files_of_fit(self) -> list[Path]:
        return []

    def unfitted(self, cache: StepCache) -> Self:
        """Return a copy with the same rows, which do not depend on the split."""
        other = copy.copy(self)
        other.cache, other.is_fitted = cache, False
        return other

    def _fit_or_reuse(self, data: FitData, inputs: Sequence[Output]) -> None:
        if not hasattr(self, "fitted"):
            super()._fit_or_reuse(data, inputs)

    def covers(self, images: Sequence[ImageFile]) -> bool:
        if images and all(image.id not in self._rows for image in images):
            return False
        self._require_rows(images)
        return True

    def _require_rows(self, images: Sequence[ImageFile]) -> None:
        if missing := [image.id for image in images if image.id not in self._rows]:
            raise MissingRowsError(
                f"The member {self.label} has no row for these images: {first_few(missing)}. Add "
                "their rows to its file, or name a further file after a comma, and build again."
            )


class FileStage(StageOfFiles[FileMember]):
    def stated_labels(self, images: Sequence[ImageFile]) -> dict[str, Label]:
        return {image.id: self._rows[image.id][0] for image in images if image.id in self._rows}

    def predict(self, images: Sequence[ImageFile], inputs: Sequence[Output]) -> Output:
        self._require_rows(images)
        rows = [self._rows[image.id] for image in images]
        predictions = Predictions(
            images=images,
            labels=[row[0] for row in rows],
            candidates=[list(map(str, row)) for row in rows] if self._has_candidates else None,
        )
        return self._output(self.fitted.id, predictions)

    def _fit_plugin(
        self, data: TrainingData, inputs: Sequence[Predictions[Any]], folder: Path, step: Context
    ) -> None:
        write_json(folder / _ROWS, {key: row[0] for key, row in self._rows.items()})
        if self._has_candidates:
            write_json(folder / _CANDIDATES, self._rows)
            step.note(
                f"{self.label}: up to {max(map(len, self._rows.values())):,} candidates for an "
                "image. The first is its caption."
            )

    @cached_property
    def _has_candidates(self) -> bool:
        return any(len(set(row)) > 1 for row in self._rows.values())

    @cached_property
    def _rows(self) -> dict[str, list[Label]]:
        """Each image's labels, best first."""
        rows: dict[str, list[Label]] = {}
        if not hasattr(self, "fitted"):
            for file in self.plugin.files:
                found = read_candidates(
                    file,
                    self.task,
                    self.plugin.encoding,
                    self.cache.reporter,
                    lambda: self.image_ids,
                )
                if clashes := [k for k, row in found.items() if {*rows.get(k, row)} != {*row}]:
                    raise ClefkitError(f"The files of {self.label} differ on {first_few(clashes)}.")
                rows |= {key: row for key, row in found.items() if key not in rows}
        elif (self.model / _CANDIDATES).exists():
            rows = json.loads((self.model / _CANDIDATES).read_bytes())
        else:
            stored = json.loads((self.model / _ROWS).read_bytes())
            rows = {k: [row if isinstance(row, str) else tuple(row)] for k, row in stored.items()}
        return rows


class ScoresStage(StageOfFiles[ScoresMember], DecidingStage[ScoresMember]):
    def check(self, data: FitData) -> None:
        table, training, warn = self._table, data.training, self.cache.reporter.warn
        own = set(table.concepts)
        if own.isdisjoint(training.concepts):
            raise ClefkitError(
                f"{self.label} has none of the data's concepts. It has {first_few(table.concepts)}."
            )
        if seen := sorted(
            {image.id for image in (*training.tune, *data.scored)} & {*table.trained_on}
        ):
            raise ClefkitError(
                f"{self.label} comes from a run that was trained on {len(seen):,} of this run's "
                f"tune and validation images: {first_few(seen)}. Give that run itself, as @RUN."
            )
        if not self.covers(data.tune_images) and not is_fixed(self.plugin):
            raise ClefkitError(
                f"{self.label} has no rows for the tune split, on which its decision rule is "
                f"tuned: its IDs are like {table.ids[0]}, and tune's like {training.tune[0].id}. "
                f"{TUNE_ADVICE} Or fix the rule, as in {self.label}:threshold=0.5."
            )
        if missing := [cui for cui in training.concepts if cui not in own]:
            warn(
                f"{self.label} has no scores for {len(missing):,} of the train split's "
                f"{len(training.concepts):,} concepts, and never assigns them: "
                f"{first_few(missing)}."
            )
        if extra := sorted(own.difference(training.concepts, *(e.concepts for e in training.tune))):
            warn(
                f"{self.label} scores concepts that no training image has, and may assign them: "
                f"{first_few(extra)}."
            )

    def stated_labels(self, images: Sequence[ImageFile]) -> dict[str, Label]:
        """Return the scores as labels, if they have only two values, such as 0 and 1."""
        ids = [image.id for image in images if image.id in self._rows]
        values = self._table.scores[[self._rows[key] for key in ids]]
        if not ids or not np.isin(values, [values.min(), values.max()]).all():
            return {}
        rows = (tuple(compress(self._table.concepts, row)) for row in values > values.min())
        return dict(zip(ids, rows, strict=True))

    def _fit_plugin(
        self, data: TrainingData, inputs: Sequence[Predictions[Any]], folder: Path, step: Context
    ) -> None:
        write_json(folder / _INDEX, {key: getattr(self._table, key) for key in _LISTS})
        np.save(folder / _SCORES, self._table.scores)

    def _has_tune_rows(self, data: FitData, inputs: Sequence[Output]) -> bool:
        return self.covers(data.tune_images)

    def _scores(self, images: Sequence[ImageFile], inputs: Sequence[Output]) -> Scored:
        self._require_rows(images)
        values = self._table.scores[[self._rows[image.id] for image in images]]
        scores = ConceptScores(concepts=self._table.concepts, values=np.asarray(values))
        return digest([self.fitted.id, images_key(images)]), scores

    @cached_property
    def _rows(self) -> dict[str, int]:
        return {key: row for row, key in enumerate(self._table.ids)}

    @cached_property
    def _table(self) -> ImageScores:
        if not hasattr(self, "fitted"):
            return self._read_files()
        index = json.loads((self.model / _INDEX).read_bytes())
        lists: dict[str, Any] = {key: tuple(index.get(key, ())) for key in _LISTS}
        scores = np.load(self.model / _SCORES, mmap_mode="r")
        return ImageScores(scores=scores, **lists)

    def _read_files(self) -> ImageScores:
        """Join the files' rows. Columns are sorted as a tagger's are, since they break ties."""
        plugin, reporter = self.plugin, self.cache.reporter
        parts = [
            read_scores(file, encoding=plugin.encoding, ids=self.image_ids, reporter=reporter)
            for file in plugin.files
        ]
        concepts = tuple(sorted({cui for part in parts for cui in part.concepts}))
        column_of = {cui: column for column, cui in enumerate(concepts)}
        ids = [key for part in parts for key in part.ids]
        values = np.zeros((len(ids), len(concepts)), dtype=np.float32)
        start = 0
        for file, part in zip(plugin.files, parts, strict=True):
            if lacking := sorted(set(concepts).difference(part.concepts)):
                reporter.warn(
                    f"{file} lacks concepts that the member's other files have, so they score 0 "
                    f"for its images: {first_few(lacking)}."
                )
            columns = [column_of[cui] for cui in part.concepts]
            values[start : start + len(part.ids), columns] = part.scores
            start += len(part.ids)
        try:
            ids, values = unique_rows(ids, values, f"The files of {self.label}")
        except ClefkitError as error:
            raise ClefkitError(f"{error} Or, if they are two models', make two members.") from None
        trained_on = tuple(key for part in parts for key in part.trained_on)
        return ImageScores(ids=tuple(ids), concepts=concepts, scores=values, trained_on=trained_on)
