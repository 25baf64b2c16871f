"""Members that were made elsewhere: `@RUN`, and `@FILE.csv` or `@FILE.csv,FILE.csv`."""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

from pydantic import Field

from clefkit.api import Context, FinishedRun, ImageFile, Predictions, TrainingData
from clefkit.api.records import Label
from clefkit.api.systems import System
from clefkit.data.ids import first_few
from clefkit.data.tables.columns import EXTRA_COLUMNS
from clefkit.data.tables.findings import bullets
from clefkit.data.tables.reader import gold_doubts, read_table
from clefkit.errors import ClefkitError
from clefkit.pipeline.stages.keys import images_key
from clefkit.pipeline.stages.stage import Output, Stage
from clefkit.store.files import write_json
from clefkit.store.keys import digest

_ROWS = "rows.json"


class RunMember(System):
    kind = "run"
    name = "run"
    tasks = ("concepts", "captions")

    run: FinishedRun

    def __str__(self) -> str:
        return str(self.run)


class FileMember(System):
    kind = "file"
    name = "file"
    tasks = ("concepts", "captions")

    files: tuple[Path, ...]
    encoding: str | None = Field(default=None, exclude_if=lambda name: name is None)

    def __str__(self) -> str:
        return "@" + ",".join(map(str, self.files))


B = TypeVar("B", RunMember, FileMember)


class _ExternalStage(Stage[B]):
    def _package(self) -> tuple[str, str]:
        return "clefkit", version("clefkit")

    def _output(self, source: str, predictions: Predictions[Any]) -> Output:
        named = replace(predictions, name=self.label)
        return Output(digest([source, images_key(predictions.images)]), named)


class RunStage(_ExternalStage[RunMember]):
    def predict(self, images: Sequence[ImageFile], inputs: Sequence[Output]) -> Output:
        return self._output(self.plugin.run.fingerprint, self.plugin.run.predict(images))

    def _fit_plugin(
        self, data: TrainingData, inputs: Sequence[Predictions[Any]], folder: Path, step: Context
    ) -> None:
        """The run is already fitted."""


class FileStage(_ExternalStage[FileMember]):
    """Its fit stores a copy of the rows, so that the run works after the files are deleted."""

    def covers(self, images: Sequence[ImageFile]) -> bool:
        missing = [image.id for image in images if image.id not in self._rows]
        if 0 < len(missing) < len(images):
            raise self._missing_rows_error(missing)
        return not missing

    def predict(self, images: Sequence[ImageFile], inputs: Sequence[Output]) -> Output:
        if not self.covers(images):
            raise self._missing_rows_error([image.id for image in images])
        labels = [self._rows[image.id] for image in images]
        return self._output(self.fitted.id, Predictions(images=images, labels=labels))

    def _fit_plugin(
        self, data: TrainingData, inputs: Sequence[Predictions[Any]], folder: Path, step: Context
    ) -> None:
        write_json(folder / _ROWS, self._rows)

    @cached_property
    def _rows(self) -> dict[str, Label]:
        if hasattr(self, "fitted"):
            stored = json.loads((self.model / _ROWS).read_bytes())
            return {key: row if isinstance(row, str) else tuple(row) for key, row in stored.items()}
        rows: dict[str, Label] = {}
        for file in self.plugin.files:
            table = read_table(file, self.task, encoding=self.plugin.encoding)
            if faults := table.findings.fatal:
                raise ClefkitError(f"{file} cannot be a member:{bullets(faults)}")
            for doubt in gold_doubts(table):
                self.cache.reporter.warn(doubt)
            for finding in table.findings:
                if finding.cause == EXTRA_COLUMNS and finding.places[0].detail:
                    self.cache.reporter.warn(
                        f"{file}: a member gives only its labels, so these columns are not used: "
                        f"{finding.places[0].detail}."
                    )
            if clashes := [key for key, row in table.labels.items() if rows.get(key, row) != row]:
                raise ClefkitError(f"The files of {self.label} differ on {first_few(clashes)}.")
            rows |= table.labels
        return rows

    def _missing_rows_error(self, ids: Sequence[str]) -> ClefkitError:
        return ClefkitError(f"The member {self.label} has no row for {first_few(ids)}.")
