"""Chooses the metrics and applies them. Files and freshly built runs are both scored here."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from itertools import compress
from pathlib import Path
from statistics import fmean
from typing import Self

from clefkit.api import Edition, Evaluation, ImageFile, Metric, Scoring, Task
from clefkit.api.metric import checked_values
from clefkit.api.objective import RANKING
from clefkit.api.records import Label
from clefkit.errors import UnavailableError, UsageError
from clefkit.loader import registry
from clefkit.loader.classes import code_of, source_of
from clefkit.loader.running import running_plugins
from clefkit.loader.spec import Spec, format_value, parse_spec, split_file_name
from clefkit.scoring.offline import without_downloads
from clefkit.scoring.ranking import PerImage, RankingPart, score_parts, stand_ins_with, weighted_sum
from clefkit.store.keys import digest, local_path, version_of
from clefkit.store.steps import StepCache

_HASH_DIGITS = 12

Labels = Mapping[str, Label]

_MANUAL_ADVICE = (
    "If you have a full one, put it in the data folder with `manual` in its name, or give it "
    "to `clefkit score` as --manual-gold FILE."
)
_ESTIMATE = f" For an estimate from open models, give `clefkit score` --metric {RANKING}."
NO_NAMES = "It needs a data folder with a table of the concepts' names, such as cui_mapping.csv."


@dataclass(frozen=True)
class MetricSuite:
    """The metrics to compute, and the signatures that say whether they are the official ones."""

    edition: Edition
    task: Task
    metrics: Sequence[Metric]
    ranked: Sequence[Metric] = ()
    """The metrics that the edition ranks by, if an estimate of that ranking is asked for."""
    stand_ins: Mapping[str, str | None] = field(default_factory=dict)
    """The edition's, with the user's options."""

    @classmethod
    def choose(cls, edition: Edition, task: Task, specs: Sequence[str | Metric] = ()) -> Self:
        """Take the named metrics and aggregates, or all. Options default to the edition's."""
        rules = edition.scoring(task)
        specs = [specs] if isinstance(specs, str | Metric) else specs
        stated: dict[str, Spec] = {}
        for spec in map(_named, specs or rules.metrics):
            if stated.setdefault(spec.name, spec) != spec:
                raise UsageError(f"The metric '{spec.name}' is given twice. Score once for each.")
            if spec.name in rules.aggregates and spec.options:
                raise UsageError(f"'{spec.name}' has no options. Give them to its parts.")
        ranked = {}
        own = {*rules.aggregates, *_official_specs(rules)}
        if RANKING in stated and RANKING not in own and not stated[RANKING].cls:
            if stated.pop(RANKING).options:
                raise UsageError(f"'{RANKING}' has no options. Give them to its parts.")
            ranked = rules.ranking()
        names = dict.fromkeys(part for name in stated for part in _metrics_in(name, rules))
        metrics = [_configure(stated.get(name, Spec(name)), rules) for name in names]
        if wrong_task := [metric.name for metric in metrics if metric.task != task]:
            raise UsageError(f"The metric '{wrong_task[0]}' does not score {task}.")
        parts = [_configure(stated.get(name, Spec(name)), rules) for name in ranked]
        return cls(edition, task, metrics, parts, stand_ins_with(stated, rules))

    @property
    def rules(self) -> Scoring:
        return self.edition.scoring(self.task)

    @property
    def aggregates(self) -> dict[str, tuple[str, ...]]:
        """The edition's aggregates whose parts are all in this suite."""
        asked = {metric.name for metric in self.metrics}
        return {
            name: parts
            for name, parts in self.rules.aggregates.items()
            if asked.issuperset(_metrics_in(name, self.rules))
        }

    def cheap(self) -> Self:
        return replace(self, metrics=[metric for metric in self.metrics if metric.cheap])

    def with_also_shown(self) -> Self:
        shown = [_configure(_named(spec), self.rules) for spec in self.rules.also_shown]
        return replace(self, metrics=[*self.metrics, *shown])

    def signature(self, metric: Metric, names: Mapping[str, str] | None = None) -> str:
        """Describe all that a metric's score depends on. `names` are the concept names it got."""
        settings, sources = metric.settings(), metric.model_sources()
        official = (
            metric.name in _official_specs(self.rules)
            and metric.name not in self.rules.unconfirmed
            and not metric.is_substitute()
            and not source_of(metric)
            # A local folder may be named like the official model and hold anything.
            and not any(isinstance(model, str) and local_path(model) for model in sources.values())
            and _configure(Spec(metric.name), self.rules).settings() == settings
        )
        signed = {**settings, **{key: _model_id(model) for key, model in sources.items()}}
        if source := code_of(metric):
            signed["source"] = f"sha256-{source.digest[:_HASH_DIGITS]}"
        if names:
            signed["names"] = f"sha256-{digest(names)[:_HASH_DIGITS]}"
        details = [f"{key}:{format_value(signed[key])}" for key in sorted(signed)]
        return _join(metric.name, [*details, f"revision:{metric.revision}"], official)

    def aggregate_signature(self, name: str, signatures: Mapping[str, str]) -> str:
        parts = self.rules.aggregates[name]
        signed = [signatures[part] for part in parts]
        official = all(signature.endswith("|official") for signature in signed)
        return _join(name, [f"mean:{','.join(parts)}", f"parts:{digest(signed)[:8]}"], official)


def _model_id(source: str | Path) -> str:
    """Identify a local model by the hash of its content, and a hub model by its revision."""
    if path := local_path(source):
        return f"sha256-{digest(path)[:_HASH_DIGITS]}"
    version = version_of(source)
    return f"{source}@{version[:_HASH_DIGITS]}" if version else str(source)


def _metrics_in(name: str, rules: Scoring) -> Iterator[str]:
    if name not in rules.aggregates:
        yield name
    for part in rules.aggregates.get(name, ()):
        yield from _metrics_in(part, rules)


def _named(stated: str | Metric) -> Spec:
    """Parse a SPEC. A local class goes by its own name, as in the results."""
    spec = parse_spec(stated)
    if spec.cls or split_file_name(spec.name)[0]:
        cls = registry.resolve("metric", spec)
        return Spec(cls.name, spec.options, cls)
    return spec


def task_of(spec: str | Metric, edition: Edition) -> Task:
    """Return the task that a metric or an aggregate scores. `ranking` means captions."""
    named = _named(spec)
    if named.name in (RANKING, *edition.captions.aggregates):
        return "captions"
    if named.name in edition.concepts.aggregates:
        return "concepts"
    return _configure(named, edition.captions).task


def _official_specs(rules: Scoring) -> dict[str, Spec]:
    return {spec.name: spec for spec in map(_named, rules.metrics)}


def _configure(spec: Spec, rules: Scoring) -> Metric:
    official = _official_specs(rules).get(spec.name, spec)
    metric: Metric = registry.create(
        "metric", Spec(spec.name, official.options | spec.options, spec.cls or official.cls)
    )
    return metric


def _join(name: str, details: Sequence[str], official: bool) -> str:
    return "|".join([name, *details, "official" if official else "unofficial"])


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
    """A file's scores by metric, with their signatures and each image's values."""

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
    ranking: list[RankingPart] = field(default_factory=list)
    """The parts of the score `ranking`, if that was asked for."""
    on_tune: bool = False

    @property
    def images(self) -> int:
        return len(self.ids)


@running_plugins()
def measure(predicted: Labels, gold: Gold, suite: MetricSuite, cache: StepCache) -> Scores:
    """Compute the suite's metrics and aggregates. One that cannot run gives a reason."""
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
            is_last = name == list(suite.rules.aggregates)[-1]
            hint = _ESTIMATE if is_last and suite.rules.stand_ins and not suite.ranked else ""
            result.unavailable[name] = f"It needs {' and '.join(missing)}.{hint}"
            continue
        rows = zip(*(result.per_image[part] for part in parts), strict=True)
        result.scores[name] = fmean(result.scores[part] for part in parts)
        result.per_image[name] = [None if None in row else fmean(row) for row in rows]
        result.signatures[name] = suite.aggregate_signature(name, result.signatures)
    by_part = _add_ranking(result, predicted, gold, suite, cache) if suite.ranked else {}
    if len(tracks := sorted(set(gold.tracks.values()))) > 1:
        for track in tracks:
            counted = [gold.tracks[key] == track for key in result.ids]
            result.tracks[track] = means = _means(result.per_image, counted)
            # The estimate's values hold each part's mean over both tracks.
            if by_part and (on_track := _means(by_part, counted)).keys() == by_part.keys():
                means[RANKING] = sum(
                    p.weight * on_track[p.name] for p in result.ranking if p.weight
                )
            elif by_part:
                del means[RANKING]
    return result


def _add_ranking(
    result: Scores, predicted: Labels, gold: Gold, suite: MetricSuite, cache: StepCache
) -> dict[str, PerImage]:
    """Add the estimate of the ranking to `result`, and return the values of its parts."""

    def score(metric: Metric, download: bool) -> tuple[PerImage, str]:
        if metric not in suite.metrics:
            with nullcontext() if download else without_downloads(metric):
                values = _per_image(metric, result.ids, predicted, gold, cache)
            return values, suite.signature(metric, gold.names() if metric.needs_names else None)
        if metric.name in result.unavailable:
            raise UnavailableError(result.unavailable[metric.name])
        return result.per_image[metric.name], result.signatures[metric.name]

    try:
        parts, by_part = score_parts(suite.rules, suite.ranked, suite.stand_ins, score)
    except UnavailableError as reason:
        result.unavailable[RANKING] = str(reason)
        return {}
    values = weighted_sum(parts, by_part)
    result.ranking.extend(parts)
    result.scores[RANKING], result.per_image[RANKING] = fmean(values), [*values]
    used = [(part.signature, part.weight) for part in parts if part.signature]
    names = ",".join(signature.partition("|")[0] for signature, _ in used)
    result.signatures[RANKING] = _join(
        RANKING, [f"sum:{names}", f"parts:{digest(used)[:8]}"], False
    )
    return by_part


def _means(per_image: Mapping[str, PerImage], counted: Sequence[bool]) -> dict[str, float]:
    values = {
        name: [value for value in compress(row, counted) if value is not None]
        for name, row in per_image.items()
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
        raise UnavailableError(f"No table of manual concepts was found. {_MANUAL_ADVICE}")
    if missing := [image_id for image_id in ids if image_id not in labels]:
        raise UnavailableError(
            f"The table of manual concepts lacks {len(missing):,} of the images, such as "
            f"{missing[0]}. {_MANUAL_ADVICE}"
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
    values = checked_values(
        metric, "measure", metric.measure(evaluation, cache.reporter), evaluation
    )
    if all(value is None for value in values):
        raise UnavailableError("No image has a gold label that this metric counts.")
    return values
