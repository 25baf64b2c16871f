"""Which metrics to compute, and the signatures that say whether they are the official ones."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from clefkit import registry
from clefkit.api import Edition, Metric, Scoring, Task
from clefkit.errors import UsageError
from clefkit.local.classes import code_of, source_of
from clefkit.spec import Spec, format_value, parse_spec, split_file_name
from clefkit.store.keys import digest
from clefkit.store.versions import local_path, version_of

_HASH_DIGITS = 12


@dataclass(frozen=True)
class MetricSuite:
    edition: Edition
    task: Task
    metrics: Sequence[Metric]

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
        names = dict.fromkeys(part for name in stated for part in _metrics_in(name, rules))
        metrics = [_configure(stated.get(name, Spec(name)), rules) for name in names]
        if wrong_task := [metric.name for metric in metrics if metric.task != task]:
            raise UsageError(f"The metric '{wrong_task[0]}' does not score {task}.")
        return cls(edition, task, metrics)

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
        """`names` are the concept names that the metric was given, if it needs them."""
        settings, sources = metric.settings(), metric.model_sources()
        official = (
            metric.name in _official_specs(self.rules)
            and metric.name not in self.rules.unconfirmed
            and not metric.is_substitute()
            and not source_of(metric)
            # A local folder may be named like the official model and hold anything.
            and not any(isinstance(one, str) and local_path(one) for one in sources.values())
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
