"""The checks of the four kinds of system. They run through the same stages as a build."""

import copy
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from clefkit.api import DraftOptions, Ensembler, ImageFile, PrecisionOptions, Task, TrainingData
from clefkit.api.systems import Member, System
from clefkit.errors import ClefkitError
from clefkit.pipeline.stages.chain import make_stage
from clefkit.pipeline.stages.fit_data import FitData, unlabelled
from clefkit.pipeline.stages.stage import Output, Stage
from clefkit.reporters import WarningLog
from clefkit.store.step_files import STEP_RECORD
from clefkit.store.steps import StepCache
from clefkit.testing import sample_data
from clefkit.testing.assertions import (
    ConformanceError,
    check_batches,
    check_order,
    checking,
    require,
    require_same,
)

_MEMBERS = 3
_RELOAD_RULE = "reloads from a moved folder"


def check_system(plugin: System, task: Task, work: Path) -> None:
    images = sample_data.unseen_images(work / "unseen")
    home = work / "fitting"
    data = sample_data.training_data(task, home / "images")
    stage = _fit(plugin, task, data, home / "first")
    predict = partial(_predict, stage)
    expected = predict(images)
    written = ", ".join(_written_since_fit(stage))
    require(not written, "only reads its folder", f"predicting wrote {written}")

    rule = "same seed, same result"
    require_same(expected, predict(images), rule, "on predicting again")
    check_order(predict, images, expected)
    check_batches(predict, images, expected)
    again = _fit(plugin, task, data, home / "second")
    require_same(expected, _predict(again, images), rule, "after fitting again")

    # Fitting on other data overwrites whatever the plugin keeps in memory.
    other_data = sample_data.training_data(task, home / "images", other=True)
    _fit(plugin, task, other_data, home / "other")
    stage.fitted = replace(stage.fitted, folder=stage.fitted.folder.rename(work / "moved"))
    shutil.rmtree(home)
    situation = "with the folder moved, another model fitted, and the cache and training set gone"
    with checking(_RELOAD_RULE, situation):
        require_same(expected, predict(images), _RELOAD_RULE, situation)


def _fit(plugin: System, task: Task, data: TrainingData, cache: Path) -> Stage[Any]:
    # In half precision, rounding alone makes results depend on the batch.
    is_auto = isinstance(plugin, PrecisionOptions) and plugin.precision == "auto"
    to_fit = plugin.model_copy(update={"precision": "fp32"} if is_auto else {})
    stage = make_stage(plugin.name, to_fit, task, StepCache(cache, WarningLog(None)))
    drafted = [*data.train, *data.tune] if isinstance(plugin, DraftOptions) else data.tune
    stage.prepare()
    with _as_conformance_errors():
        stage.fit(
            FitData(data, source="", all_names=sample_data.NAMES.copy),
            _inputs(stage, unlabelled(drafted)),
        )
    stage.plugin = plugin
    return stage


def _predict(fitted: Stage[Any], images: Sequence[ImageFile]) -> list[Any]:
    """Predict with an empty cache, so that no call can repeat an earlier one's answer."""
    stage = copy.copy(fitted)
    with tempfile.TemporaryDirectory(prefix="clefkit-") as cache, _as_conformance_errors():
        stage.plugin = fitted.plugin.model_copy()
        stage.cache = StepCache(Path(cache), WarningLog(None))
        found = stage.predict(images, _inputs(stage, images)).predictions
        if found.scores is None:
            return list(found.candidates or found.labels)
        # Concepts whose scores nearly tie may come in either order.
        return list(zip(np.array(found.scores.values), map(set, found.labels), strict=True))


def _inputs(stage: Stage[Any], images: Sequence[ImageFile]) -> list[Output]:
    if isinstance(stage.plugin, Member):
        return []
    count = _MEMBERS if isinstance(stage.plugin, Ensembler) else 1
    return [Output(str(n), sample_data.drafts(images, stage.task, n)) for n in range(count)]


def _written_since_fit(stage: Stage[Any]) -> list[str]:
    committed = (stage.fitted.folder.parent / STEP_RECORD).stat().st_mtime_ns
    return [path.name for path in stage.model.rglob("*") if path.stat().st_mtime_ns > committed]


@contextmanager
def _as_conformance_errors() -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        # `fit` writes into a `.partial` folder, which is renamed when the step is committed.
        if ".partial" not in str(error):
            raise
        raise ConformanceError(_RELOAD_RULE, f"it kept the folder's path: {error}") from error
    except ClefkitError as error:
        if not str(error).endswith("This is a fault in the plugin."):
            raise
        raise ConformanceError("one result per image", str(error)) from None
