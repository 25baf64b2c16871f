"""Logs a build's curves and scores: to `metrics.jsonl`, and to the trackers of `--log-to`.

A tracker that cannot start stops the build, and one that fails later is dropped.
"""

import json
import math
import os
import re
import shutil
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from importlib.metadata import distributions
from itertools import groupby
from pathlib import Path
from typing import Any, ClassVar

from clefkit.api import Reporter
from clefkit.api.idle import used_options
from clefkit.distributed.torchrun import started_by_torchrun
from clefkit.errors import ClefkitError, UnavailableError, UsageError, brief_cause, did_you_mean
from clefkit.pipeline.job import Job
from clefkit.store.manifest import RunScores, StageScores
from clefkit.store.metrics import METRICS, Point, append, finite_or_none, logged_in
from clefkit.store.step_files import Step

Config = Mapping[str, str | float | bool]
_PROJECT = "clefkit"


class Backend(ABC):
    title: ClassVar[str]
    distributions: ClassVar[tuple[str, ...]]
    """Any one of these will do."""
    tracker: Any

    @abstractmethod
    def start(self, run: Path, config: Config) -> str:
        """Open a log for the run with this folder, and return where the user finds it."""

    @abstractmethod
    def log(self, values: Mapping[str, float], step: int | None, axis: str) -> None:
        """Log the values. `axis` names what `step` counts, and a final score has no step."""

    @abstractmethod
    def finish(self, failed: bool) -> None: ...


class TensorBoard(Backend):
    title = "TensorBoard"
    distributions = ("tensorboard", "tb-nightly")

    def start(self, run: Path, config: Config) -> str:
        from accelerate.tracking import TensorBoardTracker
        from torch.utils.tensorboard.summary import hparams

        root = run.parent / ".tensorboard"
        # Every build logs its curves whole, so an earlier build's would be drawn twice.
        for events in (root / run.name).glob("events.out.tfevents.*"):
            events.unlink()
        self.tracker = TensorBoardTracker(run.name, root)
        self.tracker.start()
        # `store_init_configuration` would put the options in a run of their own, with no scores.
        _, session_start, _ = hparams(dict(config), {})
        self.tracker.writer.file_writer.add_summary(session_start)
        return f"tensorboard --logdir {root}"

    def log(self, values: Mapping[str, float], step: int | None, axis: str) -> None:
        self.tracker.log(values, step=step or 0)

    def finish(self, failed: bool) -> None:
        self.tracker.finish()


class WeightsAndBiases(Backend):
    title = "Weights & Biases"
    distributions = ("wandb",)

    def start(self, run: Path, config: Config) -> str:
        from accelerate.tracking import WandBTracker

        project = os.environ.get("WANDB_PROJECT") or _PROJECT
        # `create_new` leaves alone a run that the caller's script has open.
        self.tracker = WandBTracker(project, name=run.name, config=config, reinit="create_new")
        self.tracker.start()
        self._defined: set[str] = set()
        started = self.tracker.run
        return f"offline, in {Path(started.dir).parent}" if started.offline else str(started.url)

    def log(self, values: Mapping[str, float], step: int | None, axis: str) -> None:
        if step is not None:
            # W&B drops a value whose step is below the last, and every stage starts again at 0.
            for name in values.keys() - self._defined:
                self.tracker.run.define_metric(name, step_metric=axis)
            self._defined |= values.keys()
            values = {**values, axis: step}
        self.tracker.log(dict(values))

    def finish(self, failed: bool) -> None:
        self.tracker.run.finish(exit_code=int(failed))


class MLflow(Backend):
    title = "MLflow"
    distributions = ("mlflow-skinny", "mlflow")
    _run_id: str | None = None

    def start(self, run: Path, config: Config) -> str:
        import mlflow
        from accelerate.tracking import MLflowTracker

        inside_a_run = mlflow.active_run() is not None
        self.tracker = MLflowTracker(_PROJECT, run_name=run.name, nested_run=inside_a_run)
        self.tracker.start()
        self._run_id = self.tracker.active_run.info.run_id
        self.tracker.store_init_configuration(dict(config))
        return f"run {self._run_id} of the experiment '{self.tracker.experiment_name}'"

    def log(self, values: Mapping[str, float], step: int | None, axis: str) -> None:
        self.tracker.log(values, step=step or 0, run_id=self._run_id)

    def finish(self, failed: bool) -> None:
        import mlflow

        # The active run may be the caller's own, if this one never started.
        if (active := mlflow.active_run()) and active.info.run_id == self._run_id:
            mlflow.end_run("FAILED" if failed else "FINISHED")


BACKENDS: Mapping[str, type[Backend]] = {
    "tensorboard": TensorBoard,
    "wandb": WeightsAndBiases,
    "mlflow": MLflow,
}


def checked_trackers(log_to: str | Iterable[str]) -> list[str]:
    """Return each name once, if all are known and installed."""
    names = [log_to] if isinstance(log_to, str) else list(dict.fromkeys(log_to))
    for name in names:
        if name not in BACKENDS:
            raise UsageError(f"'{name}' is not a tracker. {did_you_mean(name, BACKENDS)}")
        # Not by import, which would take the folder `wandb` of an earlier run for the package.
        if not any(list(distributions(name=package)) for package in BACKENDS[name].distributions):
            raise UnavailableError(
                f"Logging to {BACKENDS[name].title} needs clefkit's extra `{name}`. In a clone "
                f'of clefkit, run: pip install ".[{name}]"'
            )
    return names


class Trackers:
    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self._open: list[Backend] = []
        self._dropped: list[Backend] = []
        """Closed only at the end, as another call to a lost server would hold up training."""

    def start(self, backend: Backend, job: Job) -> None:
        config = _config(job)
        try:
            _set_up_accelerate()
            where = backend.start(job.folder, config)
        except Exception as error:
            _abandon(backend)
            raise ClefkitError(
                f"Logging to {backend.title} cannot start ({_cause(error)}). Nothing was trained."
            ) from error
        self._open.append(backend)
        self._reporter.note(f"Logging to {backend.title}: {where}")

    def log(self, points: Sequence[Point]) -> None:
        for (stage, unit, step), group in groupby(points, lambda p: (p.stage, p.unit, p.step)):
            values = {
                _tag(stage, point.name): math.nan if point.value is None else point.value
                for point in group
            }
            for backend in list(self._open):
                with self._dropping_on_failure(backend):
                    backend.log(values, step, axis=_tag(stage, unit))

    def finish(self, failed: bool) -> None:
        for backend in list(self._open):
            with self._dropping_on_failure(backend):
                backend.finish(failed)
        for backend in self._dropped:
            _abandon(backend)

    @contextmanager
    def _dropping_on_failure(self, backend: Backend) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._open.remove(backend)
            self._dropped.append(backend)
            self._reporter.warn(
                f"Logging to {backend.title} has stopped ({_cause(error)}). The build goes on, and "
                f"{METRICS} gets every value. Repeat the finished build to log them all."
            )


@contextmanager
def open_trackers(names: Sequence[str], job: Job, reporter: Reporter) -> Iterator[Trackers]:
    trackers, failed = Trackers(reporter), True
    try:
        for name in names:
            trackers.start(BACKENDS[name](), job)
        yield trackers
        failed = False
    finally:
        trackers.finish(failed)


def _abandon(backend: Backend) -> None:
    with suppress(Exception):  # Its first failure is the one to report.
        backend.finish(failed=True)


def _cause(error: Exception) -> str:
    # `brief_cause` would put an HTTP status down to the model hub.
    return brief_cause(Exception(str(error) or type(error).__name__))


def _set_up_accelerate() -> None:
    """Make the state that accelerate's trackers need. A process's first caller sets it for good."""
    import torch
    from accelerate import PartialState

    # Without `cpu`, this process would act as if it were alone, and training would refuse that.
    PartialState(cpu=started_by_torchrun() and not torch.cuda.is_available())


def _config(job: Job) -> Config:
    recipe = job.recipe.model_dump(mode="json")
    options = {key: recipe[key] for key in ("edition", "track", "data", "extra_train")}
    options |= {"task": job.task}
    options |= {_tag("split", key): value for key, value in job.recipe.split.model_dump().items()}
    for stage in job.predictor.chain.stages:
        own = used_options(stage.plugin)
        options |= {_tag(stage.label, key): value for key, value in own.items()}
    # TensorBoard takes no other types.
    return {
        key: value if isinstance(value, str | int | float) else json.dumps(value)
        for key, value in options.items()
    }


def _tag(stage: str | None, name: str | None) -> str:
    """Return a name that all three trackers accept: `cnn #2` and `lr` give `cnn_2/lr`."""
    parts = "/".join(filter(None, (stage, name))).replace("@", " at ").split("/")
    return "/".join("_".join(re.findall(r"[\w-]+(?:\.[\w-]+)*", part)) or "_" for part in parts)


class MetricsLog:
    def __init__(self, live: Path, trackers: Trackers, reporter: Reporter) -> None:
        self.points: list[Point] = []
        """For the run's folder: the curves as the finished fits stored them, and the scores."""
        self._live = live
        self._trackers = trackers
        self._reporter = reporter
        self._sent: set[Point] = set()
        self._fits: dict[str, list[str]] = defaultdict(list)
        """The IDs of each stage's finished fits. Cross-fitting fits a stage several times."""
        self._announced = False

    def fit_started(self, stage: str) -> Callable[[Sequence[Point]], None]:
        if not self._announced:
            self._announced = True
            append(self._live, [], self._reporter)  # So that `tail -f` finds it.
            self._reporter.note(f"Until the run is finished, its metrics are in {self._live}")
        return partial(self._send, self._next_title(stage))

    def fit_finished(self, stage: str, step: Step) -> None:
        if step.id not in self._fits[stage]:
            self._keep(self._next_title(stage), logged_in(step, self._reporter))
            self._fits[stage].append(step.id)

    def add_scores(self, scores: RunScores) -> None:
        for stage in scores.stages:
            self._keep(stage.label, _score_points(stage))
        # Also without the last stage's name, so that a tracker can rank runs of different recipes.
        self._keep(None, _score_points(scores.stages[-1]))

    def _next_title(self, stage: str) -> str:
        earlier = len(self._fits[stage])
        return f"{stage} (fit {earlier + 1})" if earlier else stage

    def _keep(self, stage: str | None, points: Sequence[Point]) -> None:
        self.points += [replace(point, stage=stage) for point in points]
        self._send(stage, points)

    def _send(self, stage: str | None, points: Iterable[Point]) -> None:
        named = (replace(point, stage=stage) for point in points)
        if new := [point for point in named if point not in self._sent]:
            self._sent.update(new)
            append(self._live, new, self._reporter)
            self._trackers.log(new)


@contextmanager
def logging_metrics(job: Job, log_to: Sequence[str]) -> Iterator[MetricsLog]:
    """Listen to the job's fits. The live file stays if the build fails, as it may show why."""
    cache = job.predictor.cache
    folder = cache.root / "running" / job.folder.name
    with open_trackers(log_to, job, cache.reporter) as trackers:
        shutil.rmtree(folder, ignore_errors=True)
        cache.listener = log = MetricsLog(folder / METRICS, trackers, cache.reporter)
        yield log
    shutil.rmtree(folder, ignore_errors=True)


def _score_points(stage: StageScores) -> list[Point]:
    return [
        Point(name=f"{split}/{metric}", value=finite_or_none(value))
        for split, scores in (("tune", stage.tune), ("valid", stage.valid))
        for metric, value in scores.items()
    ]
