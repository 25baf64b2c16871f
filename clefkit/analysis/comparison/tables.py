"""Writes the table of a comparison as Markdown, LaTeX or CSV."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from clefkit.escaping import for_csv, for_latex, for_markdown

HEADINGS = ("score [95% CI]", "difference [95% CI]", "p (Holm)")
FITTED_MARK = "†"


class Row(NamedTuple):
    """One system's results on one metric, with the numbers already formatted."""

    name: str
    fitted: bool
    score: str
    difference: str
    p_holm: str
    significant: bool

    @property
    def cells(self) -> tuple[str, str, str, str]:
        name = f"{self.name} {FITTED_MARK}" if self.fitted else self.name
        p_holm = f"{self.p_holm} *" if self.significant else self.p_holm
        return name, self.score, self.difference, p_holm


def as_markdown(by_metric: Mapping[str, Sequence[Row]], notes: Iterable[str]) -> str:
    table = [["metric", "system", *HEADINGS], [":--", ":--", "--:", "--:", "--:"]]
    for metric, rows in by_metric.items():
        for name, *figures in (row.cells for row in rows):
            table.append([for_markdown(metric), for_markdown(name), *figures])
    lines = [f"| {' | '.join(cells)} |" for cells in table]
    return "\n".join([*lines, "", for_markdown(" ".join(notes)), ""])


def as_latex(
    by_metric: Mapping[str, Sequence[Row]], notes: Iterable[str], signatures: Iterable[str]
) -> str:
    def text(words: str) -> str:
        return r"$^\dagger$".join(map(for_latex, words.split(FITTED_MARK)))

    def number(figures: str) -> str:
        # In math mode, so that a hyphen becomes a minus sign.
        return "$" + figures.replace(", ", ",").replace(" ", r"\;") + "$" if figures else ""

    lines = [
        r"% Needs \usepackage{booktabs}.",
        *(f"% {ascii(signature)[1:-1]}" for signature in signatures),
        r"\begin{table}",
        r"\centering\footnotesize\setlength{\tabcolsep}{4pt}",
        rf"\caption{{{text(' '.join(notes))}}}",
        r"\smallskip",
        r"\begin{tabular}{@{}lrrl@{}}",
        r"\toprule",
        " & ".join(map(text, ["system", *HEADINGS])) + r" \\",
    ]
    for metric, rows in by_metric.items():
        lines += [r"\midrule", rf"\multicolumn{{4}}{{@{{}}l}}{{\emph{{{text(metric)}}}}} \\"]
        for row in rows:
            name = for_latex(row.name) + (r"$^\dagger$" if row.fitted else "")
            p_holm = number(f"{row.p_holm}^*" if row.significant else row.p_holm)
            lines.append(rf"{name} & {number(row.score)} & {number(row.difference)} & {p_holm} \\")
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", r"\end{table}", ""])


def as_csv(records: Iterable[Sequence[object]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(
        [for_csv(cell) if isinstance(cell, str) else cell for cell in record] for record in records
    )
    return text.getvalue()
