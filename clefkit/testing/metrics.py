"""The checks of metrics."""

import json
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from clefkit.api import Evaluation, ImageFile, Metric, Reporter
from clefkit.store.versions import version_of
from clefkit.tasks import TASKS
from clefkit.testing import sample_data
from clefkit.testing.assertions import check_batches, check_order, checking, require, require_same

Measure = Callable[[Evaluation[Any]], Iterable[float | None]]


def check_metric(metric: Metric, work: Path) -> None:
    with checking("has a signature", "`settings` must return JSON values"):
        json.dumps(dict(metric.settings()))
    with checking("has a signature", "`model_sources` must map settings to paths or hub names"):
        for source in metric.model_sources().values():
            version_of(source)
    images = sample_data.unseen_images(work / "images")
    whole = _evaluation(metric, images)

    def measure(evaluation: Evaluation[Any]) -> list[float | None]:
        return _values(partial(metric.measure, reporter=Reporter()), evaluation)

    expected = measure(whole)
    rule = "same input, same result"
    for situation in ("with an empty cache", "with a filled cache"):
        require_same(expected, measure(replace(whole, cache=work / "cache")), rule, situation)
    check_order(lambda batch: measure(_evaluation(metric, batch)), images, expected)

    empty = TASKS[metric.task].empty_label
    predicted = [empty, whole.predicted[1], empty, *whole.predicted[3:]]
    gold = [whole.gold[0], empty, empty, *whole.gold[3:]]
    with checking("scores empty labels", "with an empty prediction, gold label, and both"):
        measure(replace(whole, predicted=predicted, gold=gold))

    # `measure` may use statistics of the whole split, but a reward must not depend on its batch.
    corpus = [sample_data.label(image_id, metric.task) for image_id in sample_data.cases()]
    judge = metric.judge(corpus, Reporter())

    def judged(batch: Sequence[ImageFile]) -> list[float | None]:
        return _values(judge, _evaluation(metric, batch))

    check_batches(judged, images, judged(images))


def _evaluation(metric: Metric, images: Sequence[ImageFile]) -> Evaluation[Any]:
    return Evaluation(
        ids=[image.id for image in images],
        predicted=sample_data.drafts(images, metric.task, 0).labels,
        gold=[sample_data.label(image.id, metric.task) for image in images],
        images=images if metric.needs_images else None,
        names=sample_data.NAMES if metric.needs_names else {},
    )


def _values(measure: Measure, evaluation: Evaluation[Any]) -> list[float | None]:
    rule = "one result per image"
    values = [None if value is None else float(value) for value in measure(evaluation)]
    count = len(evaluation.ids)
    require(len(values) == count, rule, f"it gave {len(values)} values for {count} images")
    finite = all(value is None or math.isfinite(value) for value in values)
    require(finite, rule, f"each value must be finite or None, and it gave {values}")
    return values
