"""The conformance checks. A system is checked through the same stages as a build runs."""

import copy
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from clefkit.api import (
    DraftOptions,
    Edition,
    Ensembler,
    Evaluation,
    ImageFile,
    Label,
    Layout,
    Metric,
    Plugin,
    Reporter,
    Task,
    TemporaryFolder,
    TrainingData,
)
from clefkit.api.metric import checked_values
from clefkit.api.systems import Member, System, stated_precision
from clefkit.data.tables.reader import read_table
from clefkit.data.tables.writer import as_written, write_table
from clefkit.errors import PluginError
from clefkit.loader import registry
from clefkit.loader.classes import register
from clefkit.loader.declarations import check_declarations
from clefkit.loader.running import running_plugins
from clefkit.output import WarningLog
from clefkit.pipeline.recipe.plan import plain_system
from clefkit.pipeline.stages.chain import make_stage
from clefkit.pipeline.stages.fit_data import FitData, unlabelled
from clefkit.pipeline.stages.stage import Output, Stage
from clefkit.scoring.editions import choose_edition
from clefkit.scoring.format_check import check_table
from clefkit.scoring.measure import MetricSuite
from clefkit.store.keys import version_of
from clefkit.store.step_files import STEP_RECORD
from clefkit.store.steps import StepCache
from clefkit.tasks import TASKS
from clefkit.testing import sample_data

_IMPORT_RULE = "light import"
_HEAVY = {
    *("torch", "tensorflow", "jax", "transformers", "timm", "open_clip", "accelerate"),
    *("faiss", "scipy", "sklearn", "pandas", "matplotlib", "nltk", "spacy"),
}
_PROBE = "import importlib, sys; importlib.import_module(sys.argv[1]); print('', *sys.modules)"

# A script or notebook cannot be imported, and is never an installed plugin.
_known_light = {"__main__"}

_MEMBERS = 3
_RELOAD_RULE = "reloads from a moved folder"

_AWKWARD_LABELS: Mapping[Task, Mapping[str, Label]] = {
    "concepts": {"image_1": ("C0040405", "C0000726"), "image_2": (), "image_10": ("C0041618",)},
    "captions": {"image_1": 'CT, "axial"; 5 µm | left', "image_2": "Two\nlines\tand a tab."},
}

# Sums of floats come out a little differently in batches of other sizes.
_TOLERANCE = 1e-4

Predict = Callable[[Sequence[ImageFile]], list[Any]]


class ConformanceError(AssertionError):
    """A plugin broke a rule. `rule` holds the rule's name, which also starts the message."""

    def __init__(self, rule: str, detail: str) -> None:
        super().__init__(f"{rule}: {detail}")
        self.rule = rule


@running_plugins()
def check_plugin(plugin: Plugin) -> None:
    """Run a plugin on a few dozen synthetic images. Raise `ConformanceError` if it breaks a rule.

    A plugin with a `fit` is fitted three times, so give it options that make it tiny and offline.

    The rules for every plugin:

    - can be registered: the class sets and defines all that its kind needs.
    - describes itself: methods such as `models`, `citations` and `settings` return the right types.
    - light import: a new process imports its module without torch, SciPy, pandas and the like.

    For taggers, captioners, ensemblers and post-processors:

    - one result per image: the results have the right number, type and range.
    - independent of order, independent of batch: an image's result does not depend on the others.
    - same seed, same result: predicting again, and fitting again, give the same results.
    - only reads its folder: predicting writes nothing into the model's folder.
    - reloads from a moved folder: the results stay the same after the folder moves, another model
      is fitted, and the cache and training images are deleted.

    For metrics:

    - one result per image, independent of order: as above.
    - independent of batch: as above, but only for `judge`.
    - same input, same result: with no cache, an empty cache and a filled cache.
    - scores empty labels: an empty prediction, an empty gold label, or both, cause no error.
    - has a signature: `settings` gives JSON values, and `model_sources` paths or hub names.

    For editions:

    - has a usable layout: each pattern is valid and holds `{split}`.
    - names what is installed: its metrics, aggregates' parts, stand-ins and baselines exist.
    - accepts what it writes: awkward labels are written, validated and read back.

    An ensembler gets three members with noisy predictions. Numbers count as the same within 0.0001.
    Half precision rounds more than that, so a plugin at `precision=auto` is checked in fp32.
    """
    if not isinstance(plugin, System | Metric | Edition):
        raise TypeError("Pass a plugin made with its options, as in check_plugin(MyTagger()).")
    if not hasattr(plugin, "name"):
        register(type(plugin))  # A local class is named after itself.
    reason = registry.why_unusable(type(plugin), registry.GROUP_OF_KIND[plugin.kind])
    _require(reason is None, "can be registered", f"{type(plugin).__name__}: {reason}")
    if not isinstance(plugin, Edition):
        tasks = plugin.tasks if isinstance(plugin, System) else (plugin.task,)
        known = bool(tasks) and set(tasks) <= set(TASKS)
        _require(
            known, "can be registered", f"{tasks!r} is not a tuple of 'concepts' or 'captions'"
        )
    try:
        check_declarations(plugin)
    except PluginError as error:
        raise ConformanceError("describes itself", str(error)) from None
    _check_import(type(plugin).__module__)
    with TemporaryFolder() as work:
        if isinstance(plugin, System):
            for task in plugin.tasks:
                _check_system(plugin, task, Path(work, task))
        elif isinstance(plugin, Metric):
            _check_metric(plugin, work)
        else:
            _check_edition(plugin, work)


def _check_import(module: str) -> None:
    """Check that a plugin's module is quick to import, as listing or finding plugins imports it."""
    if module in _known_light:
        return
    probe = subprocess.run(
        [sys.executable, "-c", _PROBE, module],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
    )
    _require(
        probe.returncode == 0,
        _IMPORT_RULE,
        f"a new process cannot import {module}:\n{probe.stderr}",
    )
    loaded = set(probe.stdout.splitlines()[-1].split())
    heavy = ", ".join(sorted(loaded & _HEAVY))
    _require(
        not heavy, _IMPORT_RULE, f"importing {module} loads {heavy}; import that inside methods"
    )
    _known_light.update(loaded)


def _check_system(plugin: System, task: Task, work: Path) -> None:
    images = sample_data.unseen_images(work / "unseen")
    home = work / "fitting"
    data = sample_data.training_data(task, home / "images")
    stage = _fit(plugin, task, data, home / "first")
    predict = partial(_predict, stage)
    expected = predict(images)
    written = ", ".join(_written_since_fit(stage))
    _require(not written, "only reads its folder", f"predicting wrote {written}")

    rule = "same seed, same result"
    _require_same(expected, predict(images), rule, "on predicting again")
    _check_order(predict, images, expected)
    _check_batches(predict, images, expected)
    again = _fit(plugin, task, data, home / "second")
    _require_same(expected, _predict(again, images), rule, "after fitting again")

    # Fitting on other data overwrites whatever the plugin keeps in memory.
    other_data = sample_data.training_data(task, home / "images", other=True)
    _fit(plugin, task, other_data, home / "other")
    stage.fitted = replace(stage.fitted, folder=stage.fitted.folder.rename(work / "moved"))
    shutil.rmtree(home)
    situation = "with the folder moved, another model fitted, and the cache and training set gone"
    with _checking(_RELOAD_RULE, situation):
        _require_same(expected, predict(images), _RELOAD_RULE, situation)


def _fit(plugin: System, task: Task, data: TrainingData, cache: Path) -> Stage[Any]:
    # In half precision, rounding alone makes results depend on the batch.
    is_auto = stated_precision(plugin) == "auto"
    to_fit = plugin.model_copy(update={"precision": "fp32"} if is_auto else {})
    to_fit = plain_system(to_fit, choose_edition(None, ()))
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
    with TemporaryFolder() as cache, _as_conformance_errors():
        stage.plugin = fitted.plugin.model_copy()
        stage.cache = StepCache(cache, WarningLog(None))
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
    except PluginError as error:
        raise ConformanceError("one result per image", str(error)) from None


def _check_metric(metric: Metric, work: Path) -> None:
    with _checking("has a signature", "`settings` must return JSON values"):
        json.dumps(dict(metric.settings()))
    with _checking("has a signature", "`model_sources` must map settings to paths or hub names"):
        for source in metric.model_sources().values():
            version_of(source)
    images = sample_data.unseen_images(work / "images")
    whole = _evaluation(metric, images)

    def measure(evaluation: Evaluation[Any]) -> list[float | None]:
        with _as_conformance_errors():
            given = metric.measure(evaluation, Reporter())
            return checked_values(metric, "measure", given, evaluation)

    expected = measure(whole)
    rule = "same input, same result"
    for situation in ("with an empty cache", "with a filled cache"):
        _require_same(expected, measure(replace(whole, cache=work / "cache")), rule, situation)
    _check_order(lambda batch: measure(_evaluation(metric, batch)), images, expected)

    empty = TASKS[metric.task].empty_label
    predicted = [empty, whole.predicted[1], empty, *whole.predicted[3:]]
    gold = [whole.gold[0], empty, empty, *whole.gold[3:]]
    with _checking("scores empty labels", "with an empty prediction, gold label, and both"):
        measure(replace(whole, predicted=predicted, gold=gold))

    # `measure` may use statistics of the whole split, but a reward must not depend on its batch.
    corpus = [sample_data.label(image_id, metric.task) for image_id in sample_data.cases()]
    with _as_conformance_errors():
        judge = metric.checked_judge(corpus, Reporter())

    def judged(batch: Sequence[ImageFile]) -> list[float | None]:
        with _as_conformance_errors():
            return judge(_evaluation(metric, batch))

    _check_batches(judged, images, judged(images))


def _evaluation(metric: Metric, images: Sequence[ImageFile]) -> Evaluation[Any]:
    return Evaluation(
        ids=[image.id for image in images],
        predicted=sample_data.drafts(images, metric.task, 0).labels,
        gold=[sample_data.label(image.id, metric.task) for image in images],
        images=images if metric.needs_images else None,
        names=sample_data.NAMES if metric.needs_names else {},
    )


def _check_edition(edition: Edition, work: Path) -> None:
    _check_layout(edition.layout, work)
    for task in TASKS:
        _check_scoring(edition, task)
        _check_submission(edition, task, work)


def _check_layout(layout: Layout, work: Path) -> None:
    rule = "has a usable layout"
    _require(bool(layout.images), rule, "it has no pattern for images")
    _require(bool(layout.concepts or layout.captions), rule, "it has no pattern for labels")
    for name, patterns in vars(layout).items():
        _require(not isinstance(patterns, str), rule, f"`{name}` must be a tuple: add a comma")
        if name in ("split_names", "concept_names"):
            continue
        for pattern in patterns:
            # One pattern for all splits would train on the validation labels.
            _require("{split}" in pattern, rule, f"'{pattern}' does not hold {{split}}")
            with _checking(rule, f"with the pattern '{pattern}'"):
                list(work.glob(pattern.format(split="train")))


def _check_scoring(edition: Edition, task: Task) -> None:
    rule, scoring = "names what is installed", edition.scoring(task)
    _require(bool(scoring.metrics), rule, f"it has no metric for {task}")
    with _checking(rule, f"for {task}"):
        known = {metric.name for metric in MetricSuite.choose(edition, task).metrics}
        for stand_in in filter(None, scoring.stand_ins.values()):
            registry.create("metric", stand_in)
        if scoring.baseline:
            registry.create(TASKS[task].member_kind, scoring.baseline)
    for name, parts in scoring.aggregates.items():
        unknown = ", ".join(sorted(set(parts) - known))
        _require(not unknown, rule, f"'{name}' needs {unknown}, which must come before it")
        known.add(name)


def _check_submission(edition: Edition, task: Task, work: Path) -> None:
    rule, form, labels = "accepts what it writes", edition.submission, _AWKWARD_LABELS[task]
    path = work / f"{task}.{'zip' if form.zip_member else 'csv'}"
    with _checking(rule, f"for {task}"):
        write_table(path, task, labels, form)
        table = read_table(path, task)
    findings = "; ".join(map(str, check_table(table, form, list(labels))))
    _require(not findings, rule, f"`validate` says of its {task}: {findings}")
    written = {image_id: as_written(label, form) for image_id, label in labels.items()}
    _require(table.labels == written, rule, f"{written} was read back as {table.labels}")


def _require(holds: bool, rule: str, detail: str) -> None:
    if not holds:
        raise ConformanceError(rule, detail)


@contextmanager
def _checking(rule: str, situation: str) -> Iterator[None]:
    """Report any error in the block as a violation of this rule."""
    try:
        yield
    except ConformanceError:
        raise
    except Exception as error:
        raise ConformanceError(rule, f"{situation}: {type(error).__name__}: {error}") from error


def _require_same(expected: Sequence[Any], found: Sequence[Any], rule: str, situation: str) -> None:
    for before, after in zip(expected, found, strict=True):
        if not _same(before, after):
            raise ConformanceError(rule, f"{situation}, {before!r} became {after!r}")


def _check_order(predict: Predict, images: Sequence[ImageFile], expected: Sequence[Any]) -> None:
    # Reversing the images would not catch a plugin that reverses its results.
    order = [*range(1, len(images), 2), *range(0, len(images), 2)]
    found = predict([images[at] for at in order])
    situation = "with the images in another order"
    _require_same([expected[at] for at in order], found, "independent of order", situation)


def _check_batches(predict: Predict, images: Sequence[ImageFile], expected: Sequence[Any]) -> None:
    rule, situation = "independent of batch", "with one image apart from the others"
    with _checking(rule, situation):
        _require_same(expected, predict(images[:1]) + predict(images[1:]), rule, situation)


def _same(first: Any, other: Any) -> bool:
    if isinstance(first, tuple):
        return len(first) == len(other) and all(map(_same, first, other))
    if isinstance(first, float | np.ndarray) and other is not None:
        return np.shape(first) == np.shape(other) and np.allclose(first, other, 0, _TOLERANCE)
    return bool(first == other)
