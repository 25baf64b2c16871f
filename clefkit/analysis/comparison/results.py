"""What a comparison finds."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, TypeAlias

from clefkit.api import Task

CONFIDENCE = 0.95
SIGNIFICANCE = 0.05
RESAMPLES = 9999

Interval: TypeAlias = tuple[float, float]


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """One system's result on one metric. The baseline has no difference and no p-value."""

    score: float
    interval: Interval | None = None
    difference: float | None = None
    """The mean of this system's values less the baseline's."""
    difference_interval: Interval | None = None
    p_value: float | None = None
    p_holm: float | None = None
    """The p-value, corrected for testing every system on this metric."""

    @property
    def significant(self) -> bool:
        return self.p_holm is not None and self.p_holm <= SIGNIFICANCE


@dataclass(frozen=True, kw_only=True)
class ComparedSystem:
    name: str
    file: Path
    estimates: dict[str, Estimate]
    """By metric name."""
    fitted_on: list[str] = field(repr=False)
    """The scored images that it was fitted or tuned on. Nothing is known of a plain file."""
    tracks: dict[str, dict[str, float]] = field(default_factory=dict)
    """Where the images are of both tracks, its scores on each."""


@dataclass(frozen=True, kw_only=True)
class Comparison:
    task: Task
    edition: str
    images: int
    systems: list[ComparedSystem]
    """In the order given. The first is the baseline."""
    signatures: dict[str, str]
    """By metric name, in the order of the table."""
    unavailable: dict[str, str]
    """Metric name to the reason and the remedy."""
    resamples: int
    seed: int

    def render(self, form: Literal["markdown", "latex", "csv"]) -> str:
        """Return the comparison as a table."""
        from clefkit.analysis.comparison.tables import render  # It imports this module.

        return render(self, form)
