"""Estimates an edition's ranking from the official metrics that are at hand, and open stand-ins."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import TypeAlias

from clefkit.api import Metric, Scoring
from clefkit.errors import UnavailableError
from clefkit.loader import registry
from clefkit.loader.spec import Spec, format_value, parse_spec

PerImage: TypeAlias = list[float | None]
Scorer: TypeAlias = Callable[[Metric, bool], tuple[PerImage, str]]
"""Gives a metric's values and its signature. The flag says whether it may download a model."""


@dataclass(frozen=True, kw_only=True)
class RankingPart:
    """One of the metrics that an edition ranks by, and what the estimate took for it."""

    name: str
    weight: float = 0.0
    """0 if the part is left out."""
    stand_in: str | None = None
    """The SPEC of the metric that took its place."""
    score: float | None = None
    signature: str | None = None
    """That of the metric that was used."""
    reason: str | None = None
    """Why the edition's own metric was not used."""


def describe_sum(parts: Sequence[RankingPart]) -> str:
    terms = (
        f"{part.weight:.3f} x " + " for ".join(filter(None, [part.stand_in, part.name]))
        for part in parts
        if part.weight
    )
    left_out = " and ".join(part.name for part in parts if not part.weight)
    return " + ".join(terms) + (f", without {left_out}" if left_out else "")


def stand_ins_with(stated: Mapping[str, Spec], rules: Scoring) -> dict[str, str | None]:
    """Return the edition's stand-ins, each with the options that its metric is `stated` with."""
    stand_ins = dict(rules.stand_ins)
    for part, text in rules.stand_ins.items():
        # Options under the part's own name are meant for the official metric.
        if text and (spec := parse_spec(text)).name != part and spec.name in stated:
            options = spec.options | stated[spec.name].options
            written = ",".join(f"{key}={format_value(value)}" for key, value in options.items())
            stand_ins[part] = f"{spec.name}:{written}" if written else spec.name
    return stand_ins


def score_parts(
    rules: Scoring, ranked: Sequence[Metric], stand_ins: Mapping[str, str | None], score: Scorer
) -> tuple[list[RankingPart], dict[str, PerImage]]:
    """Score each of the `ranked` metrics, else its stand-in. Return the parts, and their values.

    Raise UnavailableError if a part is missing that the edition does not let the estimate lack.
    """
    parts, values = [], {}
    for metric in ranked:
        part = RankingPart(name=metric.name)
        for stand_in in dict.fromkeys([None, stand_ins.get(part.name)]):
            used = registry.create("metric", stand_in) if stand_in else metric
            # The models that an edition replaces are too large to fetch unasked.
            is_required = bool(stand_in) or part.name not in stand_ins
            try:
                values[part.name], signature = score(used, is_required)
            except UnavailableError as error:
                if is_required and not used.can_lack_names():
                    needed = f"the stand-in {stand_in}" if stand_in else part.name
                    raise UnavailableError(f"It needs {needed}. {error}") from error
                reason = f"{part.reason} Its stand-in, {used.name}: {error}" if stand_in else error
                part = replace(part, reason=str(reason))
            else:
                mean = fmean(value for value in values[part.name] if value is not None)
                part = replace(part, stand_in=stand_in, score=mean, signature=signature)
                break
        parts.append(part)
    if not values:
        raise UnavailableError(" ".join(f"{part.name}: {part.reason}" for part in parts))
    weights = rules.ranking(without=[part.name for part in parts if part.name not in values])
    return [replace(part, weight=weights.get(part.name, 0.0)) for part in parts], values


def weighted_sum(parts: Sequence[RankingPart], values: dict[str, PerImage]) -> list[float]:
    """Return a value for every image, whose mean is the weighted sum of the parts' scores."""
    columns = [
        [part.weight * value for value in _for_all_images(values[part.name])]
        for part in parts
        if part.weight
    ]
    return [sum(row) for row in zip(*columns, strict=True)]


def _for_all_images(values: PerImage) -> list[float]:
    """Give the images that a metric leaves out its mean.

    The others move away from the mean by as much as their number is smaller. That is the delta
    method for a ratio: without it, intervals would be too narrow.
    """
    counted = [value for value in values if value is not None]
    mean, stretch = fmean(counted), len(values) / len(counted)
    return [mean if value is None else value + (stretch - 1) * (value - mean) for value in values]
