"""The checks of the four kinds of system. They are fitted and run by a build's own stages."""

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

from clefkit.api import DraftOptions, Ensembler, ImageFile, Reporter, Task, TrainingData
from clefkit.api.systems import Member, System
from clefkit.errors import ClefkitError
from clefkit.pipeline.stages.chain import make_stage
from clefkit.pipeline.stages.fit_data import FitData, unlabelled
from clefkit.pipeline.stages.stage import Output, Stage
from clefkit.store.steps import StepCache
from clefkit.testing import sample_data
from clefkit.testing.assertions import (
    ConformanceError,
    blaming,
    check_batches,
    check_order,
    require,
    require_same,
)

_MEMBERS = 3
_MOVED = "reloads from a moved folder"


def check_system(plugin: System, task: Task, work: Path) -> None:
    images = sample_data.unseen_images(work / "unseen")
    home = work / "fitting"
    data = sample_data.training_data(task, home / "images")
    stage = _fit(plugin, task, data, home / "first")
    results = partial(_results, stage)
    expected = results(images)
    written = ", ".join(_written_since_fit(stage))
    require(not written, "only reads its folder", f"predicting wrote {written}")

    rule = "same seed, same result"
    require_same(expected, results(images), rule, "on predicting again")
    check_order(results, images, expected)
    check_batches(results, images, expected)
    again = _fit(plugin, task, data, home / "second")
    require_same(expected, _results(again, images), rule, "after fitting again")

    # Fitting on other data overwrites whatever the plugin keeps in memory.
    _fit(plugin, task, sample_data.training_data(task, home / "images", other=True), home / "other")
    stage.fitted = replace(stage.fitted, folder=stage.fitted.folder.rename(work / "moved"))
    shutil.rmtree(home)
    situation = "with the folder moved, another model fitted, and the cache and training set gone"
    with blaming(_MOVED, situation):
        require_same(expected, results(images), _MOVED, situation)


def _fit(plugin: System, task: Task, data: TrainingData, cache: Path) -> Stage[Any]:
    stage = make_stage(plugin.name, plugin.model_copy(), task, StepCache(cache, Reporter()))
    drafted = [*data.train, *data.tune] if isinstance(plugin, DraftOptions) else data.tune
    stage.prepare()
    with _watching_results():
        stage.fit(FitData(data, source=""), _inputs(stage, unlabelled(drafted)))
    stage.plugin = plugin
    return stage


def _results(fitted: Stage[Any], images: Sequence[ImageFile]) -> list[Any]:
    """Predict with an empty cache, so that no call can repeat an earlier one's answer."""
    stage = copy.copy(fitted)
    with tempfile.TemporaryDirectory(prefix="clefkit-") as cache, _watching_results():
        stage.plugin, stage.cache = fitted.plugin.model_copy(), StepCache(Path(cache), Reporter())
        found = stage.predict(images, _inputs(stage, images)).predictions
        if found.scores is None:
            return list(found.candidates or found.labels)
        # Concepts whose scores nearly tie may come in either order.
        return list(zip(np.array(found.scores.values), map(set, found.labels), strict=True))


def _inputs(stage: Stage[Any], images: Sequence[ImageFile]) -> list[Output]:
    if isinstance(stage.plugin, Member):
        return []
    members = range(_MEMBERS if isinstance(stage.plugin, Ensembler) else 1)
    return [Output(str(one), sample_data.drafts(images, stage.task, one)) for one in members]


def _written_since_fit(stage: Stage[Any]) -> list[str]:
    committed = (stage.fitted.folder.parent / "step.json").stat().st_mtime_ns
    return [path.name for path in stage.model.rglob("*") if path.stat().st_mtime_ns > committed]


@contextmanager
def _watching_results() -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        # The folder has moved once already: when the step that fitted it was committed.
        if ".partial" not in str(error):
            raise
        raise ConformanceError(_MOVED, f"it kept the folder's path: {error}") from error
    except ClefkitError as error:
        if not str(error).endswith("This is a fault in the plugin."):
            raise
        raise ConformanceError("one result per image", str(error)) from None
