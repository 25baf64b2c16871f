"""Applies metrics to predictions. Files and freshly built runs are both scored here."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress
from pathlib import Path
from statistics import fmean

from clefkit.api import Evaluation, ImageFile, Metric, Task
from clefkit.api.records import Label
from clefkit.errors import ClefkitError, UnavailableError
from clefkit.local.classes import code_of
from clefkit.local.running import running_plugins
from clefkit.scoring.suite import MetricSuite
from clefkit.store.steps import StepCache

Labels = Mapping[str, Label]
PerImage = list[float | None]

NO_NAMES = "It needs a data folder with a table of the concepts' names, such as cui_mapping.csv."


@dataclass(frozen=True, kw_only=True)
class Gold:
    labels: Labels
    manual: Labels | None = None
    images: Callable[[], Sequence[ImageFile]]
    """Returns the images in the labels' order. It is called only for a metric that needs them."""
    names: Callable[[], Mapping[str, str]] = dict
    """Returns the data set's concept names. It is called only for a metric that needs them."""
    files: Sequence[Path] = ()
    """The tables that were read, those of `labels` first."""
    tracks: Mapping[str, str] = field(default_factory=dict)
    """The track of each image."""
    other_track: Collection[str] = ()
    """The split's IDs that are left out because the user chose one track."""


@dataclass(frozen=True, kw_only=True)
class Scores:
    task: Task
    edition: str
    ids: Sequence[str] = field(repr=False)
    scores: dict[str, float] = field(default_factory=dict)
    unavailable: dict[str, str] = field(default_factory=dict)
    """For each metric that could not be computed, the reason and the remedy."""
    signatures: dict[str, str] = field(default_factory=dict)
    """Scores can be compared only if their signatures are equal."""
    per_image: dict[str, PerImage] = field(default_factory=dict, repr=False)
    """Metric name to a value for each of `ids`; None where the metric leaves the image out."""
    tracks: dict[str, dict[str, float]] = field(default_factory=dict)
    """The scores on each track. Empty unless the images come from both."""

    @property
    def images(self) -> int:
        return len(self.ids)


@running_plugins()
def measure(predicted: Labels, gold: Gold, suite: MetricSuite, cache: StepCache) -> Scores:
    result = Scores(task=suite.task, edition=suite.edition.name, ids=list(gold.labels))
    if suite.rules.caveat:
        cache.reporter.warn(suite.rules.caveat)
    for metric in suite.metrics:
        try:
            values = _per_image(metric, result.ids, predicted, gold, cache)
        except UnavailableError as reason:
            result.unavailable[metric.name] = str(reason)
            continue
        result.scores[metric.name] = fmean(value for value in values if value is not None)
        result.per_image[metric.name] = values
        names = gold.names() if metric.needs_names else None
        result.signatures[metric.name] = suite.signature(metric, names)
    for name, parts in suite.aggregates.items():
        if missing := [part for part in parts if part not in result.scores]:
            result.unavailable[name] = f"It needs {' and '.join(missing)}."
            continue
        rows = zip(*(result.per_image[part] for part in parts), strict=True)
        result.scores[name] = fmean(result.scores[part] for part in parts)
        result.per_image[name] = [None if None in row else fmean(row) for row in rows]
        result.signatures[name] = suite.aggregate_signature(name, result.signatures)
    if len(tracks := sorted(set(gold.tracks.values()))) > 1:
        for track in tracks:
            result.tracks[track] = _means(result, [gold.tracks[one] == track for one in result.ids])
    return result


def _means(result: Scores, counted: Sequence[bool]) -> dict[str, float]:
    values = {
        name: [value for value in compress(row, counted) if value is not None]
        for name, row in result.per_image.items()
    }
    return {name: fmean(row) for name, row in values.items() if row}


def _cache_name(metric: Metric) -> str:
    """Name the metric's own cache, so that an edit to its code starts an empty one."""
    source = code_of(metric)
    return f"{metric.name}-{source.digest[:16]}" if source else metric.name


def _per_image(
    metric: Metric, ids: Sequence[str], predicted: Labels, gold: Gold, cache: StepCache
) -> PerImage:
    labels = gold.manual if metric.manual_gold else gold.labels
    if labels is None:
        raise UnavailableError("No table of manual concepts was found. Pass --manual-gold FILE.")
    if missing := [image_id for image_id in ids if image_id not in labels]:
        raise UnavailableError(
            f"The table of manual concepts lacks {len(missing):,} of the images, such as "
            f"{missing[0]}. Pass the right one with --manual-gold FILE."
        )
    if metric.needs_names and not gold.names():
        raise UnavailableError(NO_NAMES)
    evaluation = Evaluation(
        ids=ids,
        predicted=[predicted[image_id] for image_id in ids],
        gold=[labels[image_id] for image_id in ids],
        images=gold.images() if metric.needs_images else None,
        names=gold.names() if metric.needs_names else {},
        cache=cache.root / "metrics" / _cache_name(metric),
    )
    values = [
        None if one is None else float(one) for one in metric.measure(evaluation, cache.reporter)
    ]
    if len(values) != len(ids) or not all(one is None or math.isfinite(one) for one in values):
        raise ClefkitError(
            f"The metric '{metric.name}' must give a finite number or None for each of the "
            f"{len(ids):,} images; it gave {len(values):,} values."
        )
    if all(value is None for value in values):
        raise UnavailableError("No image has a gold label that this metric counts.")
    return values
