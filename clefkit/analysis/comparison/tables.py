"""A comparison as a table. The terminal and the report take the same cells and notes."""

import csv
import io
from collections.abc import Callable
from typing import NamedTuple

from clefkit.analysis.comparison.results import SIGNIFICANCE, Comparison, Interval
from clefkit.errors import UsageError, did_you_mean
from clefkit.escaping import for_csv, for_latex, for_markdown

HEADINGS = ("score [95% CI]", "difference [95% CI]", "p (Holm)")
FITTED_MARK = "†"
_CSV_COLUMNS = (
    "metric,system,score,low,high,difference,difference_low,difference_high,p_value,p_holm,"
    "images,fitted_on,signature"
)


class Row(NamedTuple):
    name: str
    fitted: bool
    score: str
    difference: str
    p_holm: str
    significant: bool

    @property
    def cells(self) -> tuple[str, str, str, str]:
        name = f"{self.name} {FITTED_MARK}" if self.fitted else self.name
        return name, self.score, self.difference, self.p_holm + " *" * self.significant


def rows(comparison: Comparison, metric: str) -> list[Row]:
    found = []
    for system in comparison.systems:
        estimate = system.estimates[metric]
        row = Row(
            name=system.name,
            fitted=bool(system.fitted_on),
            score=_with_interval(estimate.score, estimate.interval, ".4f"),
            difference=_with_interval(estimate.difference, estimate.difference_interval, "+z.4f"),
            p_holm=_p_value(estimate.p_holm),
            significant=estimate.significant,
        )
        found.append(row)
    return found


def notes(comparison: Comparison) -> list[str]:
    """Return what a reader must know to read the table."""
    estimates = [one for system in comparison.systems for one in system.estimates.values()]
    said = [f"{comparison.images:,} images, {comparison.task}, edition {comparison.edition}."]
    if any(estimate.interval for estimate in estimates):
        said.append(
            "CI: percentile bootstrap over images "
            f"({comparison.resamples:,} resamples, seed {comparison.seed})."
        )
    if any(estimate.p_holm for estimate in estimates):
        said.append(
            f"Differences are from {comparison.systems[0].name}. p: two-sided paired randomisation "
            f"test, Holm-corrected within each metric; * marks {SIGNIFICANCE} or less."
        )
    said += [
        f"{FITTED_MARK} {system.name} was fitted or tuned on {len(system.fitted_on):,} of these "
        "images, which flatters its scores."
        for system in comparison.systems
        if system.fitted_on
    ]
    signatures = comparison.signatures
    if unofficial := [name for name in signatures if not signatures[name].endswith("|official")]:
        said.append(f"Not known to be the organisers' settings: {', '.join(unofficial)}.")
    return said


def render(comparison: Comparison, form: str) -> str:
    if form not in _RENDERERS:
        raise UsageError(f"There is no format '{form}'. {did_you_mean(form, _RENDERERS)}")
    return _RENDERERS[form](comparison)


def _markdown(comparison: Comparison) -> str:
    table = [["metric", "system", *HEADINGS], [":--", ":--", "--:", "--:", "--:"]]
    for metric in comparison.signatures:
        for name, *figures in (row.cells for row in rows(comparison, metric)):
            table.append([for_markdown(metric), for_markdown(name), *figures])
    lines = [f"| {' | '.join(cells)} |" for cells in table]
    return "\n".join([*lines, "", for_markdown(" ".join(notes(comparison))), ""])


def _latex(comparison: Comparison) -> str:
    def text(words: str) -> str:
        return r"$^\dagger$".join(map(for_latex, words.split(FITTED_MARK)))

    def number(figures: str) -> str:
        # In mathematics, so that a hyphen becomes a minus sign.
        return "$" + figures.replace(", ", ",").replace(" ", r"\;") + "$" if figures else ""

    lines = [
        r"% Needs \usepackage{booktabs}.",
        *(f"% {ascii(signature)[1:-1]}" for signature in comparison.signatures.values()),
        r"\begin{table}",
        r"\centering\footnotesize\setlength{\tabcolsep}{4pt}",
        rf"\caption{{{text(' '.join(notes(comparison)))}}}",
        r"\smallskip",
        r"\begin{tabular}{@{}lrrl@{}}",
        r"\toprule",
        " & ".join(map(text, ["system", *HEADINGS])) + r" \\",
    ]
    for metric in comparison.signatures:
        lines += [r"\midrule", rf"\multicolumn{{4}}{{@{{}}l}}{{\emph{{{text(metric)}}}}} \\"]
        for row in rows(comparison, metric):
            name = for_latex(row.name) + r"$^\dagger$" * row.fitted
            p_holm = number(row.p_holm + "^*" * row.significant)
            lines.append(rf"{name} & {number(row.score)} & {number(row.difference)} & {p_holm} \\")
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", r"\end{table}", ""])


def _csv(comparison: Comparison) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(_CSV_COLUMNS.split(","))
    for metric, signature in comparison.signatures.items():
        for system in comparison.systems:
            one = system.estimates[metric]
            writer.writerow(
                [
                    *map(for_csv, (metric, system.name)),
                    *(one.score, *(one.interval or (None, None))),
                    *(one.difference, *(one.difference_interval or (None, None))),
                    *(one.p_value, one.p_holm),
                    *(comparison.images, len(system.fitted_on), for_csv(signature)),
                ]
            )
    return text.getvalue()


def _with_interval(value: float | None, interval: Interval | None, style: str) -> str:
    if value is None:
        return ""
    bounds = f" [{interval[0]:{style}}, {interval[1]:{style}}]" if interval else ""
    return f"{value:{style}}{bounds}"


def _p_value(value: float | None) -> str:
    return "" if value is None else "<0.0001" if value < 0.0001 else f"{value:.4f}"


_RENDERERS: dict[str, Callable[[Comparison], str]] = {
    "markdown": _markdown,
    "latex": _latex,
    "csv": _csv,
}
