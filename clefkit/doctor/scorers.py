"""`clefkit doctor --metric`: can a metric score on this machine, without the network?"""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from clefkit.api import Edition, Evaluation, ImageFile, Metric, Reporter, TemporaryFolder
from clefkit.errors import ClefkitError
from clefkit.loader import registry
from clefkit.loader.running import running_plugins
from clefkit.scoring.measure import MetricSuite, task_of
from clefkit.scoring.offline import NotFetchedError, without_downloads

_LABELS: dict[str, list[Any]] = {
    "captions": ["CT of the chest.", "An X-ray of the hand."],
    "concepts": [("C0817096",), ("C0018563",)],
}


@dataclass(frozen=True, kw_only=True)
class MetricNeeds:
    """The models and data of one metric."""

    metric: str
    models: list[str]
    ready: bool
    """Whether it scored two made-up images."""
    problem: str | None
    """The cause and the remedy. None if it is ready, or if its models have yet to be fetched."""


@running_plugins()
def check_metrics(
    specs: Sequence[str | Metric],
    edition: Edition,
    download: bool,
    reporter: Reporter,
    of_stages: Sequence[Metric] = (),
) -> list[MetricNeeds]:
    """Try each metric. `ranking` means its stand-ins, and the parts that need none.

    Of the metrics that a build's stages use, only those that need a model or a download are tried.
    """
    metrics: list[Metric] = []
    for spec in [specs] if isinstance(specs, str | Metric) else specs:
        suite = MetricSuite.choose(edition, task_of(spec, edition), [spec])
        stand_ins = suite.stand_ins
        found = [*suite.metrics, *(part for part in suite.ranked if part.name not in stand_ins)]
        replacing = filter(None, (stand_ins.get(part.name) for part in suite.ranked))
        found += [registry.create("metric", stand_in) for stand_in in replacing]
        metrics += [metric for metric in found if metric not in metrics]
    for metric in of_stages:
        if not (metric.cheap or metric in metrics):
            metrics.append(metric)
    return [_check(metric, download, reporter) for metric in metrics]


def _check(metric: Metric, download: bool, reporter: Reporter) -> MetricNeeds:
    ready, problem = True, None
    try:
        if download:
            metric.download_data(reporter)
        if not metric.cheap:
            with nullcontext() if download else without_downloads(metric):
                _try(metric, reporter)
    except ClefkitError as error:
        ready, problem = False, None if isinstance(error, NotFetchedError) else str(error)
    models = [str(model) for model in metric.model_sources().values()]
    return MetricNeeds(metric=metric.name, models=models, ready=ready, problem=problem)


def _try(metric: Metric, reporter: Reporter) -> None:
    from PIL import Image

    ids, labels = ["1", "2"], _LABELS[metric.task]
    with TemporaryFolder() as folder:
        Image.linear_gradient("L").save(path := Path(folder, "image.png"))
        evaluation = Evaluation(
            ids=ids,
            predicted=labels,
            gold=labels,
            images=[ImageFile(id=key, path=path, digest="gradient") for key in ids],
            names={"C0817096": "Chest", "C0018563": "Hand"},
        )
        metric.checked_judge(labels, reporter)(evaluation)
