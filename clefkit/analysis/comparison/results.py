"""The results of a comparison, and their table: its rows and notes, as Markdown, LaTeX or CSV."""

import csv
import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

from clefkit.api import Task
from clefkit.errors import UsageError, did_you_mean
from clefkit.loader.spec import format_value
from clefkit.output import for_csv, for_latex, for_markdown
from clefkit.scoring.ranking import RankingPart, describe_sum
from clefkit.store.sweeps import SeedMean

CONFIDENCE = 0.95
SIGNIFICANCE = 0.05
RESAMPLES = 9999
_CSV_HEADER = (
    "metric,system,score,low,high,difference,difference_low,difference_high,p_value,p_holm,"
    "images,fitted_on,signature"
)
_CSV_SWEEP_HEADER = ("sd", "seeds", "best_on_tune", "leader_on_tune")

Interval: TypeAlias = tuple[float, float]

HEADINGS = ("score [95% CI]", "difference [95% CI]", "p (Holm)")
SWEEP_HEADINGS = ("seeds", "mean ± SD", *HEADINGS[1:])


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
    """Whether its mean on tune is the highest, in a sweep of several points and one tune split."""
    leader_on_tune: bool = False
    """Whether it is that point, or cannot be told from it. False for all if that was not tested."""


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

    @property
    def leader_on_tune(self) -> bool:
        return self.point is not None and self.point.leader_on_tune


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """Each system's scores, with their intervals and tests against the baseline."""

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
    ranking: list[RankingPart] = field(default_factory=list)
    """The parts of the score `ranking`, if that was asked for, with the first system's scores."""
    on_tune: bool = False

    def render(self, form: Literal["markdown", "latex", "csv"]) -> str:
        """Return the comparison as a table."""
        headings, rows, notes = table_headings(self), table_rows(self), table_notes(self, bold=True)
        if form == "markdown":
            return _as_markdown(headings, rows, notes)
        if form == "latex":
            return _as_latex(headings, rows, notes, self.signatures.values())
        if form == "csv":
            return _as_csv(self)
        hint = did_you_mean(form, ("markdown", "latex", "csv"))
        raise UsageError(f"There is no format '{form}'. {hint}")


class Row(NamedTuple):
    """One system's results on one metric, with the numbers already formatted."""

    name: str
    score: str
    difference: str
    p_holm: str
    significant: bool
    seeds: int | None = None
    """None in a table that has no such column."""
    bold: bool = False

    @property
    def cells(self) -> tuple[str, ...]:
        p_holm = f"{self.p_holm} *" if self.significant else self.p_holm
        seeds = [str(self.seeds)] if self.seeds else []
        return self.name, *seeds, self.score, self.difference, p_holm


def table_headings(comparison: Comparison) -> tuple[str, ...]:
    return SWEEP_HEADINGS if _has_sweep(comparison) else HEADINGS


def _has_sweep(comparison: Comparison) -> bool:
    return any(system.point for system in comparison.systems)


def table_rows(comparison: Comparison) -> dict[str, list[Row]]:
    """Return each metric's rows, as the terminal, Markdown, LaTeX and the report show them."""
    row = _row_over_seeds if _has_sweep(comparison) else _row
    return {
        metric: [row(system, system.estimates[metric]) for system in comparison.systems]
        for metric in comparison.signatures
    }


def table_notes(comparison: Comparison, *, bold: bool = False) -> list[str]:
    """Return the sentences that go below the table. `bold` says that the format has bold type."""
    estimates = [
        estimate for system in comparison.systems for estimate in system.estimates.values()
    ]
    images = "tune images" if comparison.on_tune else "images"
    notes = [f"{comparison.images:,} {images}, {comparison.task}, edition {comparison.edition}."]
    if comparison.on_tune:
        notes.append("Tune also chose the epochs and decision rules, so its scores are optimistic.")
    has_sd = any(estimate.sd is not None for estimate in estimates)
    if has_sd:
        notes.append("SD: sample standard deviation over seeds.")
    notes += _notes_on_leaders(comparison.systems, "In bold, the" if bold else "The")
    # With a sweep, the table has intervals only for the differences.
    sweep = _has_sweep(comparison)
    if any(estimate.difference_interval if sweep else estimate.interval for estimate in estimates):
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
    if comparison.ranking:
        notes.append(f"ranking is an unofficial estimate: {describe_sum(comparison.ranking)}.")
    signatures = comparison.signatures
    if unofficial := [name for name in signatures if not signatures[name].endswith("|official")]:
        notes.append(f"Not known to be the organisers' settings: {', '.join(unofficial)}.")
    return notes


def _notes_on_leaders(systems: Sequence[ComparedSystem], opening: str) -> Iterator[str]:
    for _, group in groupby(systems, lambda system: system.point and system.point.sweep):
        points = list(group)
        leaders = [point.name for point in points if point.leader_on_tune]
        if leaders[1:]:
            yield f"{opening} leaders on tune, which it cannot separate: {'; '.join(leaders)}."
        for best in (point for point in points if point.best_on_tune and not leaders[1:]):
            what = "best on tune" if leaders else "highest on tune, by an untested margin"
            yield f"{opening} {what}: {best.name}."


def _row(system: ComparedSystem, estimate: Estimate) -> Row:
    return Row(
        name=system.name,
        score=with_interval(estimate.score, estimate.interval, ".4f"),
        difference=with_interval(estimate.difference, estimate.difference_interval, "+z.4f"),
        p_holm=_p_value(estimate.p_holm),
        significant=estimate.significant,
    )


def _row_over_seeds(system: ComparedSystem, estimate: Estimate) -> Row:
    score = str(SeedMean(estimate.score, estimate.sd))
    return _row(system, estimate)._replace(
        score=score, seeds=system.seeds, bold=system.best_on_tune or system.leader_on_tune
    )


def with_interval(value: float | None, interval: Interval | None, style: str) -> str:
    if value is None:
        return ""
    bounds = f" [{interval[0]:{style}}, {interval[1]:{style}}]" if interval else ""
    return f"{value:{style}}{bounds}"


def _p_value(value: float | None) -> str:
    return "" if value is None else "<0.0001" if value < 0.0001 else f"{value:.4f}"


def _as_csv(comparison: Comparison) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(
        [for_csv(cell) if isinstance(cell, str) else cell for cell in record]
        for record in _csv_records(comparison)
    )
    return text.getvalue()


def _csv_records(comparison: Comparison) -> Iterator[list[object]]:
    yield [*_CSV_HEADER.split(","), *(_CSV_SWEEP_HEADER if _has_sweep(comparison) else ())]
    for metric, signature in comparison.signatures.items():
        for system in comparison.systems:
            estimate = system.estimates[metric]
            on_tune = map(format_value, (system.best_on_tune, system.leader_on_tune))
            over_seeds = (estimate.sd, system.seeds, *on_tune)
            yield [
                *(metric, system.name, estimate.score, *(estimate.interval or (None, None))),
                *(estimate.difference, *(estimate.difference_interval or (None, None))),
                *(estimate.p_value, estimate.p_holm),
                *(comparison.images, len(system.fitted_on), signature),
                *(over_seeds if _has_sweep(comparison) else ()),
            ]


def _as_markdown(
    headings: Sequence[str], by_metric: Mapping[str, Sequence[Row]], notes: Iterable[str]
) -> str:
    table = [["metric", "system", *headings], [":--", ":--", *["--:"] * len(headings)]]
    for metric, rows in by_metric.items():
        for row in rows:
            name, *figures = row._replace(score=f"**{row.score}**").cells if row.bold else row.cells
            name = f"**{for_markdown(name.strip())}**" if row.bold else for_markdown(name)
            table.append([for_markdown(metric), name, *figures])
    lines = [f"| {' | '.join(cells)} |" for cells in table]
    return "\n".join([*lines, "", for_markdown(" ".join(notes)), ""])


def _as_latex(
    headings: Sequence[str],
    by_metric: Mapping[str, Sequence[Row]],
    notes: Iterable[str],
    signatures: Iterable[str],
) -> str:
    def text(words: str) -> str:
        return r"$\pm$".join(map(for_latex, words.split("±")))

    def number(figures: str) -> str:
        # In math mode, so that a hyphen becomes a minus sign.
        math = figures.replace(" ± ", r"\pm").replace(", ", ",").replace(" ", r"\;")
        return f"${math}$" if figures else ""

    columns = 1 + len(headings)
    lines = [
        r"% Needs \usepackage{booktabs}.",
        *(f"% {ascii(signature)[1:-1]}" for signature in signatures),
        r"\begin{table}",
        r"\centering\footnotesize\setlength{\tabcolsep}{4pt}",
        rf"\caption{{{text(' '.join(notes))}}}",
        r"\smallskip",
        rf"\begin{{tabular}}{{@{{}}l{'r' * (columns - 2)}l@{{}}}}",
        r"\toprule",
        " & ".join(map(text, ["system", *headings])) + r" \\",
    ]
    for metric, rows in by_metric.items():
        lines += [
            r"\midrule",
            rf"\multicolumn{{{columns}}}{{@{{}}l}}{{\emph{{{text(metric)}}}}} \\",
        ]
        for row in rows:
            name = for_latex(row.name)
            p_holm = number(f"{row.p_holm}^*" if row.significant else row.p_holm)
            score = number(rf"\mathbf{{{row.score}}}" if row.bold else row.score)
            name = rf"\textbf{{{name}}}" if row.bold else name
            seeds = [str(row.seeds)] if row.seeds else []
            lines.append(" & ".join([name, *seeds, score, number(row.difference), p_holm]) + r" \\")
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", r"\end{table}", ""])
