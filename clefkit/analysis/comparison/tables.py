"""Writes the table of a comparison as Markdown, LaTeX or CSV."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from clefkit.escaping import for_csv, for_latex, for_markdown

HEADINGS = ("score [95% CI]", "difference [95% CI]", "p (Holm)")
SWEEP_HEADINGS = ("seeds", "mean ± SD", *HEADINGS[1:])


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


def as_markdown(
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


def as_latex(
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


def as_csv(records: Iterable[Sequence[object]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(
        [for_csv(cell) if isinstance(cell, str) else cell for cell in record] for record in records
    )
    return text.getvalue()
