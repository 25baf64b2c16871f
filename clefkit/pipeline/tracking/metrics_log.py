"""A build's metrics: written to a file and sent to the trackers as they come."""

import shutil
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from clefkit.api import Reporter
from clefkit.pipeline.job import Job
from clefkit.pipeline.tracking.trackers import Trackers, open_trackers
from clefkit.store.manifest import RunScores, StageScores
from clefkit.store.metrics import METRICS, Point, append, finite_or_none, logged_in
from clefkit.store.step_files import Step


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
