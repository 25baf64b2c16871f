"""The stage of a member that is given as scores files, `@a.npz,b.npz`."""

import json
from collections.abc import Sequence
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from clefkit.api import ConceptScores, Context, ImageFile, Label, Predictions, TrainingData
from clefkit.data.arrays import unique_rows
from clefkit.data.ids import first_few
from clefkit.data.scores_file import ImageScores, read_scores
from clefkit.errors import ClefkitError
from clefkit.pipeline.stages.external_members import TUNE_ADVICE, ScoresMember, StageOfFiles
from clefkit.pipeline.stages.fit_data import FitData
from clefkit.pipeline.stages.keys import images_key
from clefkit.pipeline.stages.kinds import DecidingStage, Scored, is_fixed
from clefkit.pipeline.stages.stage import Output
from clefkit.store.files import write_json
from clefkit.store.keys import digest

_INDEX, _SCORES = "index.json", "scores.npy"
_LISTS = ("ids", "concepts", "trained_on")


class ScoresStage(StageOfFiles[ScoresMember], DecidingStage[ScoresMember]):
    def check(self, data: FitData) -> None:
        table, training, warn = self._table, data.training, self.cache.reporter.warn
        own = set(table.concepts)
        if own.isdisjoint(training.concepts):
            raise ClefkitError(
                f"{self.label} has none of the data's concepts. It has {first_few(table.concepts)}."
            )
        if seen := sorted({one.id for one in (*training.tune, *data.scored)} & {*table.trained_on}):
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
        """Scores of only two values, such as 0 and 1, are labels."""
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
            read_scores(one, encoding=plugin.encoding, reporter=reporter) for one in plugin.files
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
