"""A stage: one plugin of a run, fitted and applied as cached steps."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

from clefkit import registry
from clefkit.api import (
    Affects,
    Context,
    FinishedRun,
    ImageFile,
    Metric,
    Predictions,
    Task,
    TrainingData,
)
from clefkit.api.plugin import options_affecting
from clefkit.api.systems import Member, System
from clefkit.errors import ClefkitError
from clefkit.pipeline.lesson import Lesson
from clefkit.store.files import write_json
from clefkit.store.keys import digest
from clefkit.store.manifest import StageRecord
from clefkit.store.reuse import Basis
from clefkit.store.statements import metrics_of, with_statements
from clefkit.store.step_files import Step
from clefkit.store.steps import StepCache, Work
from clefkit.store.team import divide
from clefkit.store.versions import untouched_since

S = TypeVar("S", bound=System)

# The most work that an interruption of a prediction loses, and the least that a process takes on.
_IMAGES_IN_A_PART = {"concepts": 4096, "captions": 512}
_NAMES = "names.json"


@dataclass(frozen=True)
class Output:
    """A stage's predictions, and the ID on which later keys are chained."""

    id: str
    predictions: Predictions[Any]


@dataclass
class Stage(ABC, Generic[S]):
    """Call `fit` or `restore`, then `predict`."""

    label: str
    plugin: S
    task: Task
    cache: StepCache
    fold: tuple[int, int] | None = None
    """For a k-fold member, the number of the fold that it holds out, and k."""

    def __post_init__(self) -> None:
        self.fitted: Step
        self.tuned: dict[str, Any] = {}
        self._rehearsal: Step | None = None
        self._metrics: list[Metric] = []
        with suppress(ClefkitError):  # A run still predicts without the metric that it trained by.
            self._metrics = metrics_of(self.plugin)
        self._code = self.cache.code.of_plugin(self.plugin, self._metrics)

    @property
    def model(self) -> Path:
        return self.fitted.folder / "model"

    @property
    def upstream(self) -> dict[str, FinishedRun]:
        return {key: value for key, value in self.plugin if isinstance(value, FinishedRun)}

    @property
    def learns(self) -> bool:
        """Whether `fit` needs the earlier stages' predictions."""
        return False

    @property
    def needs_tune(self) -> bool:
        """Whether, if it learns, those predictions must cover the tune split."""
        return True

    def covers(self, images: Sequence[ImageFile]) -> bool:
        """Say whether it can predict for these images. Only a file of predictions may not."""
        return True

    def prepare(self) -> None:
        # Kept as a step, so that a repeated build imports no model library and asks no hub.
        self.cache.run(
            "prepare",
            self._preparation(),
            lambda _, step: self.plugin.prepare(step),
            basis=self._preparation_basis(),
        )

    def prepared(self) -> Step | None:
        return self.cache.reusable("prepare", self._preparation(), self._preparation_basis())

    def member_key(self, lesson: Lesson) -> str:
        """Return the key of a member's fit."""
        return digest(self._fit_key(self._own(lesson), []))

    def is_fitted(self, lesson: Lesson) -> bool:
        """Say whether a member's fit would be reused."""
        lesson = self._own(lesson)
        key, basis = self._fit_key(lesson, []), self._fit_basis(lesson)
        return self.cache.reusable("fit", key, basis) is not None

    def fit(self, lesson: Lesson, inputs: Sequence[Output]) -> None:
        """Fit on the lesson. `inputs` are the earlier stages' predictions for it."""
        lesson = self._own(lesson)
        self._learn(lesson, inputs)
        self._tune(lesson, inputs)

    def finally_fitted(self, everything: Lesson) -> Self:
        """Return the stage with a member's model fitted again. What was tuned is kept."""
        if not isinstance(self.plugin, Member):
            return self
        final = copy.copy(self)
        final._rehearsal = self.fitted
        final._learn(self._narrowed(everything), [])
        return final

    def restore(self, record: StageRecord) -> None:
        if record.revision != self.plugin.revision:
            raise ClefkitError(
                f"{self.label} was fitted by revision {record.revision} of its plugin, and "
                f"{self.plugin.revision} is installed. Install {record.package} {record.version}, "
                "or build the run again from its recipe.toml."
            )
        step = self.cache.find("fit", record.fit_key)
        if step is None or step.id != record.fit_id:
            raise ClefkitError(
                f"The fitted model of {self.label} is not in {self.cache.root}. Keep a run beside "
                "the cache in which it was built, or build it again from its recipe.toml."
            )
        self.fitted, self.tuned = step, record.tuned
        if self._code and not self._code.made(step):
            self.cache.warn(self._code.warning)

    def record(self) -> StageRecord:
        package, version = self._origin()
        first = self._rehearsal or self.fitted
        record = StageRecord(
            label=self.label,
            kind=self.plugin.kind,
            plugin=self.plugin.name,
            revision=self.plugin.revision,
            package=package,
            version=version,
            options=self.plugin.model_dump(mode="json"),
            upstream={key: run.fingerprint for key, run in self.upstream.items()},
            fold=self.fold,
            fit_key=self.fitted.key,
            fit_id=self.fitted.id,
            fit_seconds=first.seconds + (self.fitted.seconds if self._rehearsal else 0),
            facts=first.facts,
            tuned=self.tuned,
            metrics=[(one.name, dict(one.settings())) for one in self._metrics],
            versions={source: one for source, one in self.fitted.versions.items() if one},
        )
        return with_statements(record, self.plugin, first.models)

    @abstractmethod
    def predict(self, images: Sequence[ImageFile], inputs: Sequence[Output]) -> Output: ...

    @abstractmethod
    def _fit(
        self, data: TrainingData, inputs: Sequence[Predictions[Any]], folder: Path, step: Context
    ) -> None: ...

    def _tune(self, lesson: Lesson, inputs: Sequence[Output]) -> None:
        return

    def _narrowed(self, lesson: Lesson) -> Lesson:
        return lesson

    def _own(self, lesson: Lesson) -> Lesson:
        lesson = self._narrowed(lesson)
        return lesson.of_fold(*self.fold) if self.fold else lesson

    def _learn(self, lesson: Lesson, inputs: Sequence[Output]) -> None:
        worked = False

        def work(folder: Path, step: Context) -> None:
            nonlocal worked
            step.note(f"{self.label}: fitting{' on all labelled images' * bool(self._rehearsal)}")
            write_json(folder / "concepts.json", lesson.data.concepts)
            write_json(folder / _NAMES, lesson.data.names)
            (folder / "model").mkdir()
            self._fit(lesson.data, [one.predictions for one in inputs], folder / "model", step)
            worked = True

        key, basis = self._fit_key(lesson, inputs), self._fit_basis(lesson)
        self.fitted = self.cache.run("fit", key, work, self._rehearsal, basis)
        if not worked:
            self.cache.note(f"{self.label}: reusing the fitted model")

    def _origin(self) -> tuple[str, str]:
        origin = registry.find(self.plugin.kind, self.plugin.name)
        return origin.package, origin.version

    def _identity(self) -> dict[str, Any]:
        return identity_of(self.plugin, Affects.FIT)

    def _preparation(self) -> dict[str, Any]:
        # A run that matters only to prediction is still checked before training.
        return self._identity() | ({"runs": self.upstream} if self.upstream else {})

    def _preparation_basis(self) -> Basis:
        return Basis(metric_models=metric_models(self._metrics), refits=True)

    def _fit_basis(self, lesson: Lesson) -> Basis:
        return Basis(
            code=self._code,
            metric_models=metric_models(self._metrics),
            images=[*lesson.data.train, *lesson.data.tune],
            refits=True,
        )

    def _fit_key(self, lesson: Lesson, inputs: Sequence[Output]) -> dict[str, Any]:
        earlier = [self._rehearsal.id] if self._rehearsal else [one.id for one in inputs]
        key = {**self._identity(), "data": lesson.fingerprint, "inputs": earlier}
        if lesson.layout_names == lesson.data.names or self.cache.refit:
            return key
        # Release 0.1.0 missed these names, and stored none. Its models are not trained again.
        older = key | {"data": lesson.with_layout_names().fingerprint}
        step = self.cache.find("fit", digest(older))
        if step is None or (step.folder / _NAMES).exists():
            return key
        basis = self._fit_basis(lesson)
        is_best = step.fallbacks <= self.cache.unavailable and self.cache.reusable(
            "fit", older, basis
        )
        is_refitted = step.name not in self.cache.preferred and self.cache.reusable("fit", key)
        return older if is_best and not is_refitted else key

    def _after_fit(
        self,
        kind: str,
        affects: Affects,
        upstream: Any,
        work: Work,
        images: Sequence[ImageFile] = (),
    ) -> Step:
        # The fit's ID stands for its options, whose files may be gone by now.
        fit_options = options_affecting(self.plugin, Affects.FIT)
        options = options_affecting(self.plugin, affects)
        key = {
            "fit": self.fitted.id,
            "revision": self.plugin.revision,
            "options": {key: value for key, value in options.items() if key not in fit_options},
            "upstream": upstream,
        }
        models = metric_models(self._metrics)
        basis = Basis(code=self._code, metric_models=models, images=images, fitted=self.fitted)
        step = self.cache.run(kind, key, work, basis=basis)
        self._warn_of_other_models(step)
        return step

    def _warn_of_other_models(self, step: Step) -> None:
        fitted = self.fitted
        for source, version in step.versions.items():
            if fitted.from_first_release and not untouched_since([source], fitted.record):
                verb = "may have"
            elif version and fitted.versions.get(source) not in (None, version):
                verb = "has"
            else:
                continue
            self.cache.warn(
                f"{source} {verb} changed since {self.label} was fitted with it, and these "
                "predictions use it as it is now. Build the run again to fit with it too."
            )

    def _in_parts(
        self,
        kind: str,
        affects: Affects,
        images: Sequence[ImageFile],
        inputs: Sequence[Output],
        work: Callable[[Sequence[ImageFile], str, Path, Context], None],
    ) -> tuple[str, list[Path]]:
        """Return an ID for the whole, and each part's folder. `work` also gets a bar's title."""
        size = _IMAGES_IN_A_PART[self.task]
        starts = range(0, len(images), size)
        steps = []
        for number, start in enumerate(starts, start=1):
            part = images[start : start + size]
            title = f"{self.label}: predicting" + f", part {number} of {len(starts)}" * (
                len(starts) > 1
            )
            upstream = [[one.id for one in inputs], identify(part)]
            steps.append(
                partial(self._after_fit, kind, affects, upstream, partial(work, part, title), part)
            )
        done = divide(steps)
        return digest([step.id for step in done]), [step.folder for step in done]


def identity_of(plugin: System, step: Affects) -> dict[str, Any]:
    """Return all of a plugin on which a step, or one before it, depends."""
    metrics = metrics_of(plugin)
    return {
        "plugin": [plugin.kind, plugin.name, plugin.revision],
        "options": options_affecting(plugin, step),
        **({"metrics": [[one.revision, one.settings()] for one in metrics]} if metrics else {}),
    }


def metric_models(metrics: Sequence[Metric]) -> list[str]:
    return [str(source) for metric in metrics for source in metric.model_sources().values()]


def identify(images: Sequence[ImageFile]) -> list[tuple[str, str]]:
    return [(image.id, image.digest) for image in images]
