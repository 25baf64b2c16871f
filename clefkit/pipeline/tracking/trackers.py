"""`--log-to`: a tracker that cannot start stops the build, and one that fails later is dropped."""

import json
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.metadata import distributions
from itertools import groupby

from clefkit.api import Reporter
from clefkit.api.idle import used_options
from clefkit.distributed.torchrun import started_by_torchrun
from clefkit.errors import ClefkitError, UnavailableError, UsageError, brief_cause, did_you_mean
from clefkit.pipeline.job import Job
from clefkit.pipeline.tracking.backends import BACKENDS, Backend, Config
from clefkit.store.metrics import METRICS, Point


def checked_trackers(log_to: str | Iterable[str]) -> list[str]:
    """Return each name once, if all are known and installed."""
    names = [log_to] if isinstance(log_to, str) else list(dict.fromkeys(log_to))
    for name in names:
        if name not in BACKENDS:
            raise UsageError(f"'{name}' is not a tracker. {did_you_mean(name, BACKENDS)}")
        # Not by import, which would take the folder `wandb` of an earlier run for the package.
        if not any(list(distributions(name=one)) for one in BACKENDS[name].distributions):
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
    """Its trackers need its state, which the first caller in a process sets for good."""
    import torch
    from accelerate import PartialState

    # Without `cpu`, this process would act as if it were alone, and training would refuse that.
    PartialState(cpu=started_by_torchrun() and not torch.cuda.is_available())


def _config(job: Job) -> Config:
    recipe = job.recipe.model_dump(mode="json")
    options = {key: recipe[key] for key in ("edition", "track", "data", "extra_train")}
    options |= {"task": job.task}
    options |= {_tag("split", key): one for key, one in job.recipe.split.model_dump().items()}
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
