"""A stage: one plugin of a run, fitted and applied as cached steps."""

import copy
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Generic, Self, TypeVar, get_args

from clefkit.api import (
    Affects,
    Concepts,
    Context,
    FinishedRun,
    ImageFile,
    Metric,
    Predictions,
    Task,
    TemporaryFolder,
    TrainingData,
)
from clefkit.api.idle import idle_options_of, used_options
from clefkit.api.models import Precision
from clefkit.api.plugin import first_affected, options_affecting
from clefkit.api.systems import Member, System, stated_precision
from clefkit.distributed.group import distribute
from clefkit.errors import ClefkitError
from clefkit.loader import registry
from clefkit.loader.classes import code_of, refuse_changed_files, source_of
from clefkit.loader.origins import origins_of
from clefkit.loader.spec import parse_spec
from clefkit.pipeline.stages.fit_data import FitData, Fold, UsedRun
from clefkit.pipeline.stages.keys import (
    CONCEPT_NAMES,
    applying_key,
    fit_key,
    identity_of,
    images_key,
    metric_models,
)
from clefkit.pipeline.stages.outputs import read_concepts
from clefkit.scoring.measure import NO_NAMES
from clefkit.store.citations import with_citations
from clefkit.store.code import Code
from clefkit.store.files import write_json
from clefkit.store.keys import digest, paths_in
from clefkit.store.manifest import WEIGHT_OPTIONS, StageRecord
from clefkit.store.reuse import Dependencies, check_same_models
from clefkit.store.stated_models import metrics_of, with_stated_models
from clefkit.store.step_context import StepContext, Work
from clefkit.store.step_files import Step
from clefkit.store.steps import StepCache
from clefkit.tasks import TASKS

S = TypeVar("S", bound=System)


@dataclass(frozen=True)
class Output:
    """A stage's predictions, with the ID that stands for them in later stages' keys."""

    id: str
    predictions: Predictions[Any]


@dataclass
class Stage(ABC, Generic[S]):
    """Call `fit` or `restore`, then `predict`."""

    label: str
    plugin: S
    task: Task
    cache: StepCache
    fold: Fold | None = None
    run_name: str = ""
    """`@RUN`, if this is a stage of a run that is used by another."""

    def __post_init__(self) -> None:
        self.fitted: Step
        self.is_fitted = False
        self.tuned: dict[str, Any] = {}
        self.training_images: int | None = None
        self._rehearsal: Step | None = None
        self._metrics: list[Metric] = []
        with suppress(ClefkitError):  # A stored run predicts even if its metric is uninstalled.
            self._metrics = metrics_of(self.plugin)
        self._code = Code.of([self.plugin, *self._metrics])
        self.reads: dict[str, str | None] = {}
        """The hash of each file that the plugin has read by itself, in fitting or predicting."""

    @property
    def model(self) -> Path:
        return self.fitted.folder / "model"

    @property
    def plugins(self) -> list[S | Metric]:
        """Its plugin, and the metrics that this uses."""
        return [self.plugin, *self._metrics]

    @property
    def concepts(self) -> Concepts:
        """The concepts that it was fitted on. For a tagger, the columns of its scores."""
        return read_concepts(self.fitted.folder)

    @property
    def concept_names(self) -> dict[str, str]:
        """Each concept's name by CUI, if the fit has stored them."""
        file = self.fitted.folder / CONCEPT_NAMES
        return json.loads(file.read_bytes()) if file.exists() else {}

    @property
    def upstream(self) -> dict[str, FinishedRun]:
        return {key: value for key, value in self.plugin if isinstance(value, FinishedRun)}

    @property
    def is_trained(self) -> bool:
        """Whether it is a tagger or captioner, which a final fit trains again."""
        return isinstance(self.plugin, Member)

    @property
    def files_of_fit(self) -> list[Path]:
        """The files and folders that its options name, and that a new fit would read."""
        return paths_in(options_affecting(self.plugin, Affects.FIT))

    @property
    def fits_on_predictions(self) -> bool:
        """Whether `fit` needs the earlier stages' predictions."""
        return False

    @property
    def needs_tune(self) -> bool:
        """Whether those predictions must cover the tune split."""
        return True

    def covers(self, images: Sequence[ImageFile]) -> bool:
        """Say whether it can predict for these images. Only a CSV member can lack some."""
        return True

    def prepare(self) -> None:
        # Cached as a step, so that a repeated build imports no model library and asks no hub.
        with self.cache.open("prepare", *self._prepare_step()) as step:
            if step.context:
                self.plugin.prepare(step.context)

    def prepared(self) -> Step | None:
        return self.cache.reusable("prepare", *self._prepare_step())

    def with_names(self, data: FitData) -> FitData:
        """Add the concept names if a metric needs them. They stay out of other stages' keys."""
        metrics = [metric for metric in self._metrics if metric.needs_names]
        if not metrics:
            return data
        data = data.with_all_names()
        if data.training.names:
            return data
        for metric in metrics:
            if not metric.can_lack_names():
                raise ClefkitError(
                    f"{self.label} cannot use the metric '{metric.name}'. {NO_NAMES}"
                )
            self.cache.reporter.note(f"The build goes on without '{metric.name}'. {NO_NAMES}")
        return data

    def is_fitted_with(self, option: str) -> bool:
        return first_affected(type(self.plugin).model_fields[option].metadata) is Affects.FIT

    def use_runs(self, runs: Mapping[str, FinishedRun]) -> None:
        self.plugin = self.plugin.model_copy(update=runs)

    def use_unseen_runs(self, data: FitData, fit: bool = True) -> bool:
        """Replace each run that it uses by a fit that has not seen the images which it holds out.

        Without `fit`, nothing is trained, and the result is False if something would have to be.
        """
        runs = {
            option: run.unseen(
                self._own_data(data) if self.is_fitted_with(option) else data,
                self.fold if option in WEIGHT_OPTIONS else None,
                fit,
            )
            for option, run in self._used_runs.items()
        }
        if found := {option: run for option, run in runs.items() if run}:
            self.use_runs(found)
        return len(found) == len(runs)

    def unfitted(self, cache: StepCache) -> Self:
        """Return a copy to fit on other data."""
        return replace(self, cache=cache)

    def fit_status(self, data: FitData) -> tuple[str, bool]:
        """Return the key of a member's fit, and whether it is cached."""
        key, depends = self._fit_step(self._own_data(data), [])
        return digest(key), self.cache.reusable("fit", key, depends) is not None

    def fit(self, data: FitData, inputs: Sequence[Output]) -> None:
        """Fit and tune the plugin. `inputs` are the earlier stages' predictions for this data."""
        data = self._own_data(data)
        self._fit_or_reuse(data, inputs)
        self._tune(data, inputs)
        self.is_fitted = True

    def refit_on_all(self, everything: FitData, cache: StepCache) -> Self:
        """Return a copy with a new model. Its concepts and its tuned decision rule are kept."""
        final = copy.copy(self)
        final.cache, final._rehearsal = cache, self.fitted
        data = replace(everything, training=replace(everything.training, concepts=self.concepts))
        final._fit_or_reuse(self.with_names(data), [])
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
                "the cache in which it was built, import its zip again, or build it again from its "
                "recipe.toml."
            )
        self.fitted, self.tuned, self.training_images = step, record.tuned, record.training_images
        self.reads, self.is_fitted = dict(record.reads), True

    def record(self) -> StageRecord:
        package, version = self._package()
        first, runs = self._rehearsal or self.fitted, self._used_runs
        record = StageRecord(
            label=self.label,
            kind=self.plugin.kind,
            plugin=self.plugin.name,
            revision=self.plugin.revision,
            package=package,
            version=version,
            source=source.stored if (source := code_of(self.plugin)) else None,
            reads=self.reads,
            options=used_options(self.plugin),
            idle_options=list(idle_options_of(self.plugin)),
            upstream={key: run.as_stored.fingerprint for key, run in runs.items()},
            other_fits={key: run.records for key, run in runs.items() if run is not run.as_stored},
            training_images=self.training_images,
            fold=self.fold,
            fit_key=self.fitted.key,
            fit_id=self.fitted.id,
            fit_seconds=first.seconds + (self.fitted.seconds if self._rehearsal else 0),
            facts=first.facts,
            tuned=self.tuned,
            metrics=[(metric.name, dict(metric.settings())) for metric in self._metrics],
            metric_sources={
                parse_spec(spec).name: copied.stored
                for spec, metric in zip(self.plugin.metrics(), self._metrics, strict=False)
                if (copied := source_of(metric))
            },
            versions={source: hashed for source, hashed in self.fitted.versions.items() if hashed},
            device=self.fitted.device,
            precision=self.fitted.precision,
            # Stages of concepts are never given a caption.
            stores_captions=TASKS[self.task].label_is_text and self.plugin.stores_captions(),
        )
        record = with_stated_models(record, self.plugin, first.models)
        used = (stage for run in runs.values() for stage in run.records)
        return with_citations(record, self.plugin, first.models, used)

    @contextmanager
    def context(self) -> Iterator[Context]:
        """Yield a context in which to use the fitted model for a result that is not cached."""
        with TemporaryFolder() as folder:
            yield StepContext(self.cache, Path(folder, "scratch"), self._using_fit((), {}), set())

    @abstractmethod
    def predict(self, images: Sequence[ImageFile], inputs: Sequence[Output]) -> Output: ...

    @abstractmethod
    def _fit_plugin(
        self, data: TrainingData, inputs: Sequence[Predictions[Any]], folder: Path, step: Context
    ) -> None: ...

    def _tune(self, data: FitData, inputs: Sequence[Output]) -> None:
        return

    def _select_concepts(self, data: FitData) -> FitData:
        return data

    @property
    def _used_runs(self) -> dict[str, UsedRun]:
        return {key: run for key, run in self.upstream.items() if isinstance(run, UsedRun)}

    def _own_data(self, data: FitData) -> FitData:
        data = self.with_names(self._select_concepts(data))
        return data.of_fold(*self.fold) if self.fold else data

    def _fit_or_reuse(self, data: FitData, inputs: Sequence[Output]) -> None:
        listener = self.cache.listener
        label = f"{self.run_name}/{self.label}" if self.run_name else self.label
        title = f"{label} (final)" if self._rehearsal else label
        with self.cache.open("fit", *self._fit_step(data, inputs)) as step:
            if step.context:
                if listener:
                    step.context.metrics.send_to(listener.fit_started(title))
                what = "fitting on all labelled images" if self._rehearsal else "fitting"
                step.context.note(f"{label}: {what}")
                write_json(step.folder / "concepts.json", data.training.concepts)
                write_json(step.folder / CONCEPT_NAMES, data.training.names)
                (step.folder / "model").mkdir()
                predictions = [output.predictions for output in inputs]
                self._fit_plugin(data.training, predictions, step.folder / "model", step.context)
        self.fitted, self.reads = step.result, dict(step.result.reads)
        self.training_images = len(data.training.train) if self.is_trained else None
        if listener:
            listener.fit_finished(title, self.fitted)
        if not step.context:
            self.cache.reporter.note(f"{label}: reusing the fitted model")

    @property
    def _precision(self) -> str | None:
        stated = stated_precision(self.plugin)
        # A plugin's own field of this name wins, and may mean anything.
        return stated if stated in get_args(Precision) else None

    @property
    def _depends(self) -> Dependencies:
        """What each of its steps depends on."""
        models = metric_models(self._metrics)
        return Dependencies(code=self._code, origins=origins_of(self.plugin), metric_models=models)

    def _package(self) -> tuple[str, str]:
        if source := source_of(self.plugin):
            return "local", source.digest[:12]
        installed = registry.find(self.plugin.kind, self.plugin.name)
        return installed.package, installed.version

    def _prepare_step(self) -> tuple[dict[str, Any], Dependencies]:
        # With the runs in the key, one that only prediction uses is still checked before training.
        key = identity_of(self.plugin, Affects.FIT) | {"runs": self.upstream}
        return key, replace(self._depends, refits=True)

    def _fit_step(
        self, data: FitData, inputs: Sequence[Output]
    ) -> tuple[dict[str, Any], Dependencies]:
        depends = replace(
            self._depends,
            images=[*data.training.train, *data.training.tune],
            refits=True,
            rehearsal=self._rehearsal,
            precision=self._precision,
        )
        earlier = [self._rehearsal.id] if self._rehearsal else [output.id for output in inputs]
        return fit_key(self.plugin, data, earlier), depends

    def _run_step(
        self,
        kind: str,
        affects: Affects,
        upstream: Any,
        work: Work,
        images: Sequence[ImageFile] = (),
        loaded: dict[str, Any] | None = None,
    ) -> Step:
        """Run a cached step that uses the fitted model."""
        key = applying_key(self.plugin, self.fitted.id, affects, upstream) | self._code.key
        depends = self._using_fit(images, {} if loaded is None else loaded)
        # Code that only looks whether a file is there would go on without it, unheard.
        needed = {name: read for name, read in self.reads.items() if name not in self.fitted.reads}
        refuse_changed_files(self.label, needed, self._code.missing(needed))
        step = self.cache.run(kind, key, work, depends)
        refuse_changed_files(self.label, self.reads, step.reads)
        self.reads = step.reads | self.reads
        check_same_models(self.label, self.fitted, step, self.cache.reporter)
        return step

    def _using_fit(self, images: Sequence[ImageFile], loaded: dict[str, Any]) -> Dependencies:
        applied = replace(self._depends, fitted=self.fitted, precision=self._precision)
        return replace(applied, images=images, loaded=loaded)

    def _run_in_parts(
        self,
        kind: str,
        affects: Affects,
        images: Sequence[ImageFile],
        inputs: Sequence[Output],
        work: Callable[[Sequence[ImageFile], str, Path, Context], None],
    ) -> tuple[str, list[Path]]:
        """Predict in cached parts. Return an ID for the whole, and each part's folder."""
        size = TASKS[self.task].images_per_part
        starts = range(0, len(images), size)
        steps = []
        loaded: dict[str, Any] = {}
        for number, start in enumerate(starts, start=1):
            part = images[start : start + size]
            title = f"{self.label}: predicting"
            if len(starts) > 1:
                title += f", part {number} of {len(starts)}"
            upstream = [[output.id for output in inputs], images_key(part)]
            on_part = partial(work, part, title)
            steps.append(partial(self._run_step, kind, affects, upstream, on_part, part, loaded))
        done = distribute(steps)
        loaded.clear()
        return digest([step.id for step in done]), [step.folder for step in done]
