"""The results of a comparison, and the rows and notes in which they are shown."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, TypeAlias

from clefkit.analysis.comparison import tables
from clefkit.api import Task
from clefkit.errors import UsageError, did_you_mean

CONFIDENCE = 0.95
SIGNIFICANCE = 0.05
RESAMPLES = 9999
_CSV_HEADER = (
    "metric,system,score,low,high,difference,difference_low,difference_high,p_value,p_holm,"
    "images,fitted_on,signature"
)

Interval: TypeAlias = tuple[float, float]


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """One system's result on one metric. The baseline has no difference and no p-value."""

    score: float
    interval: Interval | None = None
    difference: float | None = None
    """The mean over images of this system's value minus the baseline's."""
    difference_interval: Interval | None = None
    p_value: float | None = None
    p_holm: float | None = None
    """The p-value after Holm's correction for the number of systems tested on this metric."""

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
    """Its scores on each track. Empty unless the images come from both."""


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
    """For each metric that could not be computed, the reason and the remedy."""
    resamples: int
    seed: int

    def render(self, form: Literal["markdown", "latex", "csv"]) -> str:
        """Return the comparison as a table."""
        if form == "markdown":
            return tables.as_markdown(table_rows(self), table_notes(self))
        if form == "latex":
            return tables.as_latex(table_rows(self), table_notes(self), self.signatures.values())
        if form == "csv":
            return tables.as_csv(_csv_records(self))
        hint = did_you_mean(form, ("markdown", "latex", "csv"))
        raise UsageError(f"There is no format '{form}'. {hint}")


def table_rows(comparison: Comparison) -> dict[str, list[tables.Row]]:
    """Return each metric's rows, as the terminal, Markdown, LaTeX and the report show them."""
    return {
        metric: [_row(system, system.estimates[metric]) for system in comparison.systems]
        for metric in comparison.signatures
    }


def table_notes(comparison: Comparison) -> list[str]:
    """Return the sentences that go below the table."""
    estimates = [one for system in comparison.systems for one in system.estimates.values()]
    notes = [f"{comparison.images:,} images, {comparison.task}, edition {comparison.edition}."]
    if any(estimate.interval for estimate in estimates):
        notes.append(
            "CI: percentile bootstrap over images "
            f"({comparison.resamples:,} resamples, seed {comparison.seed})."
        )
    if any(estimate.p_holm for estimate in estimates):
        notes.append(
            f"Differences are from {comparison.systems[0].name}. p: two-sided paired randomisation "
            f"test, Holm-corrected within each metric; * marks {SIGNIFICANCE} or less."
        )
    notes += [
        f"{tables.FITTED_MARK} {system.name} was fitted or tuned on {len(system.fitted_on):,} of "
        "these images, which flatters its scores."
        for system in comparison.systems
        if system.fitted_on
    ]
    signatures = comparison.signatures
    if unofficial := [name for name in signatures if not signatures[name].endswith("|official")]:
        notes.append(f"Not known to be the organisers' settings: {', '.join(unofficial)}.")
    return notes


def _row(system: ComparedSystem, estimate: Estimate) -> tables.Row:
    return tables.Row(
        name=system.name,
        fitted=bool(system.fitted_on),
        score=_with_interval(estimate.score, estimate.interval, ".4f"),
        difference=_with_interval(estimate.difference, estimate.difference_interval, "+z.4f"),
        p_holm=_p_value(estimate.p_holm),
        significant=estimate.significant,
    )


def _with_interval(value: float | None, interval: Interval | None, style: str) -> str:
    if value is None:
        return ""
    bounds = f" [{interval[0]:{style}}, {interval[1]:{style}}]" if interval else ""
    return f"{value:{style}}{bounds}"


def _p_value(value: float | None) -> str:
    return "" if value is None else "<0.0001" if value < 0.0001 else f"{value:.4f}"


def _csv_records(comparison: Comparison) -> Iterator[list[object]]:
    yield [*_CSV_HEADER.split(",")]
    for metric, signature in comparison.signatures.items():
        for system in comparison.systems:
            estimate = system.estimates[metric]
            yield [
                *(metric, system.name, estimate.score, *(estimate.interval or (None, None))),
                *(estimate.difference, *(estimate.difference_interval or (None, None))),
                *(estimate.p_value, estimate.p_holm),
                *(comparison.images, len(system.fitted_on), signature),
            ]
