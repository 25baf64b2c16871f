"""Estimates an edition's ranking from the official metrics that are at hand, and open stand-ins."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import TypeAlias

from clefkit.api import Metric, Scoring
from clefkit.errors import UnavailableError
from clefkit.loader import registry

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

    def __str__(self) -> str:
        if not self.weight:
            return f"{self.name} is left out"
        used = f"{self.stand_in} for {self.name}" if self.stand_in else self.name
        return f"{self.weight:.3f} x {used}"


def score_parts(
    rules: Scoring, ranked: Sequence[Metric], score: Scorer
) -> tuple[list[RankingPart], dict[str, PerImage]]:
    """Score each of the `ranked` metrics, else its stand-in. Return the parts, and their values."""
    parts, values = [], {}
    for metric in ranked:
        part = RankingPart(name=metric.name)
        for stand_in in dict.fromkeys([None, rules.stand_ins.get(part.name)]):
            used = registry.create("metric", stand_in) if stand_in else metric
            # The models that an edition replaces are too large to fetch unasked.
            download = bool(stand_in) or part.name not in rules.stand_ins
            try:
                values[part.name], signature = score(used, download)
            except UnavailableError as error:
                reason = f"{part.reason} Its stand-in, {used.name}: {error}" if stand_in else error
                part = replace(part, reason=str(reason))
            else:
                mean = fmean(value for value in values[part.name] if value is not None)
                part = replace(part, stand_in=stand_in, score=mean, signature=signature)
                break
        parts.append(part)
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
