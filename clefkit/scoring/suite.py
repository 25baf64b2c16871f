"""Which metrics to compute, and the signatures that say whether they are the official ones."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from clefkit import registry
from clefkit.api import Edition, Metric, Scoring, Task
from clefkit.errors import UsageError
from clefkit.spec import Spec, format_value, parse_spec
from clefkit.store.keys import digest
from clefkit.store.versions import local_path, version_of

_SIGNED_DIGITS = 12


@dataclass(frozen=True)
class MetricSuite:
    edition: Edition
    task: Task
    metrics: Sequence[Metric]

    @classmethod
    def choose(cls, edition: Edition, task: Task, specs: Sequence[str] = ()) -> Self:
        """Take the named metrics and aggregates, or all. Options not stated are the edition's."""
        rules = edition.scoring(task)
        stated: dict[str, Spec] = {}
        for spec in map(parse_spec, specs or rules.metrics):
            if stated.setdefault(spec.name, spec) != spec:
                raise UsageError(f"The metric '{spec.name}' is given twice. Score once for each.")
            if spec.name in rules.aggregates and spec.options:
                raise UsageError(f"'{spec.name}' has no options. Give them to its parts.")
        names = dict.fromkeys(part for name in stated for part in _parts(name, rules))
        metrics = [_configure(stated.get(name, Spec(name)), rules) for name in names]
        if strays := [metric.name for metric in metrics if metric.task != task]:
            raise UsageError(f"The metric '{strays[0]}' does not score {task}.")
        return cls(edition, task, metrics)

    @property
    def rules(self) -> Scoring:
        return self.edition.scoring(self.task)

    @property
    def aggregates(self) -> dict[str, tuple[str, ...]]:
        """The edition's aggregates of which every part is asked for."""
        asked = {metric.name for metric in self.metrics}
        return {
            name: parts
            for name, parts in self.rules.aggregates.items()
            if asked.issuperset(_parts(name, self.rules))
        }

    def cheap(self) -> Self:
        return replace(self, metrics=[metric for metric in self.metrics if metric.cheap])

    def signature(self, metric: Metric) -> str:
        settings, sources = metric.settings(), metric.model_sources()
        official = (
            metric.name in _official_specs(self.rules)
            and metric.name not in self.rules.unconfirmed
            and not metric.is_substitute()
            # A folder can go by the name of the official model.
            and not any(isinstance(one, str) and local_path(one) for one in sources.values())
            and _configure(Spec(metric.name), self.rules).settings() == settings
        )
        signed = {**settings, **{key: _signed(source) for key, source in sources.items()}}
        details = [f"{key}:{format_value(signed[key])}" for key in sorted(signed)]
        return _join(metric.name, [*details, f"revision:{metric.revision}"], official)

    def aggregate_signature(self, name: str, signatures: Mapping[str, str]) -> str:
        parts = self.rules.aggregates[name]
        below = [signatures[part] for part in parts]
        official = all(signature.endswith("|official") for signature in below)
        return _join(name, [f"mean:{','.join(parts)}", f"parts:{digest(below)[:8]}"], official)


def _signed(source: str | Path) -> str:
    """A local model goes by its content, wherever it lies, and a hub model by its revision."""
    if path := local_path(source):
        return f"sha256-{digest(path)[:_SIGNED_DIGITS]}"
    version = version_of(source)
    return f"{source}@{version[:_SIGNED_DIGITS]}" if version else str(source)


def _parts(name: str, rules: Scoring) -> Iterator[str]:
    if name not in rules.aggregates:
        yield name
    for part in rules.aggregates.get(name, ()):
        yield from _parts(part, rules)


def _official_specs(rules: Scoring) -> dict[str, Spec]:
    return {spec.name: spec for spec in map(parse_spec, rules.metrics)}


def _configure(spec: Spec, rules: Scoring) -> Metric:
    official = _official_specs(rules).get(spec.name, spec)
    metric: Metric = registry.create("metric", Spec(spec.name, official.options | spec.options))
    return metric


def _join(name: str, details: Sequence[str], official: bool) -> str:
    return "|".join([name, *details, "official" if official else "unofficial"])
