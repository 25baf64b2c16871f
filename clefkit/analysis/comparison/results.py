"""The results of a comparison, and the rows and notes in which they are shown."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeAlias

from clefkit.analysis.comparison import tables
from clefkit.api import Task
from clefkit.errors import UsageError, did_you_mean
from clefkit.spec import format_value
from clefkit.store.sweeps import SeedMean

CONFIDENCE = 0.95
SIGNIFICANCE = 0.05
RESAMPLES = 9999
_CSV_HEADER = (
    "metric,system,score,low,high,difference,difference_low,difference_high,p_value,p_holm,"
    "images,fitted_on,signature"
)
_CSV_SWEEP_HEADER = ("sd", "seeds", "best_on_tune")

Interval: TypeAlias = tuple[float, float]


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """One system's result on one metric. The baseline has no difference and no p-value."""

    score: float
    """For a point of a sweep, the mean over seeds."""
    sd: float | None = None
    """The sample standard deviation over seeds, if there are several."""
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
class ComparedPoint:
    """The point of a sweep's grid that a system stands for."""

    sweep: str
    options: dict[str, Any]
    runs: list[str]
    """The names of its finished runs, one for each seed."""
    best_on_tune: bool
    """False in a sweep that has only one point, or several tune splits."""


@dataclass(frozen=True, kw_only=True)
class ComparedSystem:
    name: str
    file: Path
    """For a point of a sweep, that of its first seed."""
    estimates: dict[str, Estimate]
    """By metric name."""
    fitted_on: list[str] = field(repr=False)
    """The images that it was fitted or tuned on, which are left out of every system's scores."""
    tracks: dict[str, dict[str, float]] = field(default_factory=dict)
    """Its scores on each track. Empty unless the images come from both."""
    point: ComparedPoint | None = None

    @property
    def seeds(self) -> int:
        return len(self.point.runs) if self.point else 1

    @property
    def best_on_tune(self) -> bool:
        return self.point is not None and self.point.best_on_tune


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

    @property
    def has_sweep(self) -> bool:
        return any(system.point for system in self.systems)

    def render(self, form: Literal["markdown", "latex", "csv"]) -> str:
        """Return the comparison as a table."""
        headings, rows, notes = table_headings(self), table_rows(self), table_notes(self, bold=True)
        if form == "markdown":
            return tables.as_markdown(headings, rows, notes)
        if form == "latex":
            return tables.as_latex(headings, rows, notes, self.signatures.values())
        if form == "csv":
            return tables.as_csv(_csv_records(self))
        hint = did_you_mean(form, ("markdown", "latex", "csv"))
        raise UsageError(f"There is no format '{form}'. {hint}")


def table_headings(comparison: Comparison) -> tuple[str, ...]:
    return tables.SWEEP_HEADINGS if comparison.has_sweep else tables.HEADINGS


def table_rows(comparison: Comparison) -> dict[str, list[tables.Row]]:
    """Return each metric's rows, as the terminal, Markdown, LaTeX and the report show them."""
    row = _row_over_seeds if comparison.has_sweep else _row
    return {
        metric: [row(system, system.estimates[metric]) for system in comparison.systems]
        for metric in comparison.signatures
    }


def table_notes(comparison: Comparison, *, bold: bool = False) -> list[str]:
    """Return the sentences that go below the table. `bold` says that the format has bold type."""
    estimates = [one for system in comparison.systems for one in system.estimates.values()]
    notes = [f"{comparison.images:,} images, {comparison.task}, edition {comparison.edition}."]
    has_sd = any(estimate.sd is not None for estimate in estimates)
    if has_sd:
        notes.append("SD: sample standard deviation over seeds.")
    if best := [system.name for system in comparison.systems if system.best_on_tune]:
        notes.append(f"{'In bold, the best' if bold else 'Best'} on tune: {'; '.join(best)}.")
    # With a sweep, the table has intervals only for the differences.
    sweep = comparison.has_sweep
    if any(one.difference_interval if sweep else one.interval for one in estimates):
        notes.append(
            "CI: percentile bootstrap over images "
            f"({comparison.resamples:,} resamples, seed {comparison.seed})."
        )
    if any(estimate.p_holm for estimate in estimates):
        test = "two-sided paired randomisation test"
        if has_sd:
            test = f"the larger from a {test} over images and Welch's t-test over seeds"
        notes.append(
            f"Differences are from {comparison.systems[0].name}. p: {test}, Holm-corrected within "
            f"each metric; * marks {SIGNIFICANCE} or less."
        )
    notes += [
        f"All scores leave out the {len(system.fitted_on):,} images that {system.name} was fitted "
        "or tuned on."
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
        score=_with_interval(estimate.score, estimate.interval, ".4f"),
        difference=_with_interval(estimate.difference, estimate.difference_interval, "+z.4f"),
        p_holm=_p_value(estimate.p_holm),
        significant=estimate.significant,
    )


def _row_over_seeds(system: ComparedSystem, estimate: Estimate) -> tables.Row:
    score = str(SeedMean(estimate.score, estimate.sd))
    return _row(system, estimate)._replace(
        score=score, seeds=system.seeds, bold=system.best_on_tune
    )


def _with_interval(value: float | None, interval: Interval | None, style: str) -> str:
    if value is None:
        return ""
    bounds = f" [{interval[0]:{style}}, {interval[1]:{style}}]" if interval else ""
    return f"{value:{style}}{bounds}"


def _p_value(value: float | None) -> str:
    return "" if value is None else "<0.0001" if value < 0.0001 else f"{value:.4f}"


def _csv_records(comparison: Comparison) -> Iterator[list[object]]:
    yield [*_CSV_HEADER.split(","), *(_CSV_SWEEP_HEADER if comparison.has_sweep else ())]
    for metric, signature in comparison.signatures.items():
        for system in comparison.systems:
            estimate = system.estimates[metric]
            over_seeds = (estimate.sd, system.seeds, format_value(system.best_on_tune))
            yield [
                *(metric, system.name, estimate.score, *(estimate.interval or (None, None))),
                *(estimate.difference, *(estimate.difference_interval or (None, None))),
                *(estimate.p_value, estimate.p_holm),
                *(comparison.images, len(system.fitted_on), signature),
                *(over_seeds if comparison.has_sweep else ()),
            ]
