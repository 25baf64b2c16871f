"""What a captioning system is tuned for: by default, an estimate of the edition's ranking."""

from collections.abc import Callable, Iterable, Mapping
from typing import Self

from pydantic import ValidationError

from clefkit.api.edition import Scoring
from clefkit.api.metric import Metric
from clefkit.api.mixes import Mix, format_mix, parse_mix
from clefkit.api.plugin import Plugin, inherited_options
from clefkit.errors import UsageError

RANKING = "ranking"
_OBJECTIVE = "objective"
_PROXY = "proxy"


class ObjectiveOptions(Plugin):
    """The option `objective`, which one setting gives to every stage. Inherit it beside a kind.

    A build replaces the names `objective`, `proxy`, `ranking` and `overall` in `metric_sums` by
    their metrics, so a plugin sees, and its run stores, only plain sums.
    """

    objective: Mix = RANKING
    """The metric or sum that other options mean by `objective`, or in cheap terms by `proxy`.
    `ranking` is the edition's ranking on small, open models, and `overall` on the official ones."""

    def metric_sums(self) -> dict[str, str]:
        """Return the options in use that take a sum of metrics, with their values."""
        return {}

    def idle_options(self) -> dict[str, str]:
        idle = super().idle_options()
        if self._named_terms().isdisjoint((_OBJECTIVE, _PROXY)):
            example = "tune_for" if "tune_for" in type(self).model_fields else "stop_on"
            idle[_OBJECTIVE] = f"matters only where an option names it, as in {example}=objective"
        return idle

    def _named_terms(self) -> set[str]:
        return {term for text in self.metric_sums().values() for term in parse_mix(text)}

    def with_plain_sums(self, scoring: Scoring, metric: Callable[[str], Metric]) -> Self:
        """Return the plugin with those names spelled out. `metric` makes a metric from its SPEC."""
        named = _rankings(scoring)
        named[_OBJECTIVE] = objective = _expanded(inherited_options(self).objective, named)
        if _PROXY in self._named_terms():
            named[_PROXY] = _summed(
                (spec if (part := metric(spec)).cheap else part.cheap_term, weight)
                for spec, weight in objective.items()
            )
        plain = {
            key: format_mix(_expanded(text, named))
            for key, text in self.metric_sums().items()
            if named.keys() & parse_mix(text).keys()
        }
        if not plain:
            return self
        if _OBJECTIVE not in self._hidden:  # Now idle, so it must not change a cache key.
            plain[_OBJECTIVE] = type(self).model_fields[_OBJECTIVE].default
        try:
            type(self).model_validate(dict(self) | plain)
        except ValidationError as error:
            cause = error.errors()[0]["msg"].removeprefix("Value error, ")
            raise UsageError(f"The {self.kind} '{self.name}': {cause}.") from None
        return self.model_copy(update=plain)  # A copy keeps the options' origins.


def _rankings(scoring: Scoring) -> dict[str, dict[str, float]]:
    """Return the ranking on stand-ins, and on the official metrics under its official name."""
    official = {spec.partition(":")[0]: spec for spec in scoring.metrics}
    specs = official | {name: spec for name, spec in scoring.stand_ins.items() if spec}
    left_out = [name for name, spec in scoring.stand_ins.items() if spec is None]
    named = {RANKING: {specs[name]: weight for name, weight in scoring.ranking(left_out).items()}}
    for aggregate in list(scoring.aggregates)[-1:]:
        named[aggregate] = {official[name]: weight for name, weight in scoring.ranking().items()}
    return named


def _expanded(text: str, named: Mapping[str, Mapping[str, float]]) -> dict[str, float]:
    return _summed(
        (spec, weight * share)
        for term, weight in parse_mix(text).items()
        for spec, share in named.get(term, {term: 1.0}).items()
    )


def _summed(terms: Iterable[tuple[str, float]]) -> dict[str, float]:
    mix: dict[str, float] = {}
    for spec, weight in terms:
        mix[spec] = mix.get(spec, 0.0) + weight
    return mix
