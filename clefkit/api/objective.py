"""What a captioning system is tuned for: by default, an estimate of the edition's ranking."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Self

from pydantic import ValidationError

from clefkit.api.edition import Scoring
from clefkit.api.idle import idle_options_of
from clefkit.api.metric import Metric
from clefkit.api.mixes import Mix, format_mix, parse_mix
from clefkit.api.plugin import Plugin, inherited_options
from clefkit.errors import UsageError

RANKING = "ranking"
_OBJECTIVE = "objective"
_PROXY = "proxy"
_ADVICE = {
    "overall": "This edition has no overall score: use `ranking`.",
    _OBJECTIVE: "It stands for the option `objective`, which cannot name itself.",
    _PROXY: "It is made from the option `objective`: give it as utility=proxy or reward=proxy.",
}
"""What to say where a name cannot be spelled out."""
_NAMES = (RANKING, *_ADVICE)


class ObjectiveOptions(Plugin):
    """The option `objective`, which one setting gives to every stage. Inherit it beside a kind.

    A build replaces the names `objective`, `proxy`, `ranking` and `overall` in `metric_sums` by
    their metrics, so a plugin sees, and its run stores, only plain sums.
    """

    objective: Mix = RANKING
    """The metric or sum that other options mean by `objective`, or in cheap terms by `proxy`.
    `ranking` is the edition's ranking on small, open models, and `overall` on the official ones.
    `proxy` has `support` in place of `entailment` and `alignscore`, `concept_f1` in place of
    `medcat`, and `rouge1` in place of any other metric that needs a model."""

    def metric_sums(self) -> dict[str, str]:
        """Return the options in use that take a sum of metrics, with their values."""
        return {}

    def idle_options(self) -> dict[str, str]:
        idle = super().idle_options()
        # A subclass that declares the field again may mean something else by it.
        owners = [cls for cls in type(self).__mro__ if _OBJECTIVE in inspect.get_annotations(cls)]
        if len(owners) == 1 and self._named_terms().isdisjoint((_OBJECTIVE, _PROXY)):
            example = "tune_for" if "tune_for" in type(self).model_fields else "stop_on"
            idle[_OBJECTIVE] = f"matters only where an option names it, as in {example}=objective"
        return idle

    def _named_terms(self) -> set[str]:
        return {term for text in self.metric_sums().values() for term in parse_mix(text)}

    def depends_on_edition(self) -> bool:
        """Say whether a sum has a name that a build spells out."""
        return any(term.partition(":")[0] in _NAMES for term in self._named_terms())

    def with_plain_sums(self, scoring: Scoring, metric: Callable[[str], Metric]) -> Self:
        """Return the plugin with those names spelled out. `metric` makes a metric from its SPEC."""
        named, used = _rankings(scoring), self._named_terms()
        if used & {_OBJECTIVE, _PROXY}:
            named[_OBJECTIVE] = _expanded(inherited_options(self).objective, named)
        if _PROXY in used:
            named[_PROXY] = proxy_of(inherited_options(self).objective, scoring, metric)
        plain = {
            key: format_mix(mix)
            for key, text in self.metric_sums().items()
            if (mix := _expanded(text, named)) != parse_mix(text)
        }
        if not plain:
            return self
        if _OBJECTIVE in idle_options_of(self.model_copy(update=plain)):  # Keep it out of keys.
            plain[_OBJECTIVE] = RANKING
        try:
            type(self).model_validate(dict(self) | plain)
        except ValidationError as error:
            cause = error.errors()[0]["msg"].removeprefix("Value error, ")
            raise UsageError(f"The {self.kind} '{self.name}': {cause}.") from None
        return self.model_copy(update=plain)  # A copy keeps the options' origins.


def proxy_of(objective: str, scoring: Scoring, metric: Callable[[str], Metric]) -> dict[str, float]:
    """Return an objective's SPECs and weights, with a cheap term for each that needs a model."""
    return _summed(
        (spec if (part := metric(spec)).cheap else part.cheap_term, weight)
        for spec, weight in _expanded(objective, _rankings(scoring)).items()
    )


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
    mix = parse_mix(text)
    for term in sorted(mix.keys() - named.keys()):
        name, _, options = term.partition(":")
        if name in _NAMES:
            advice = "It takes no option but weight=W." if options else _ADVICE[name]
            raise UsageError(f"The name '{name}' cannot be used here. {advice}")
    return _summed(
        (spec, weight * share)
        for term, weight in mix.items()
        for spec, share in named.get(term, {term: 1.0}).items()
    )


def _summed(terms: Iterable[tuple[str, float]]) -> dict[str, float]:
    mix: dict[str, float] = {}
    for spec, weight in terms:
        mix[spec] = mix.get(spec, 0.0) + weight
    return mix
