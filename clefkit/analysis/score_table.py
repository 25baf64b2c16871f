"""A table of runs and their scores on each split, as Markdown, CSV or LaTeX that fits the page."""

import csv
import io
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from clefkit.output import for_csv, for_latex, for_markdown

MISSING = "-"

# In characters of \footnotesize type, on a CEUR page.
_LINE_WIDTH = 98
_TEXT_WIDTH = 24
_COLUMN_GAP = 2
_LINES_PER_FLOAT = 36


class Score(NamedTuple):
    """A column of scores."""

    split: str
    metric: str
    title: str
    """The metric's name in print."""


class Row(NamedTuple):
    texts: Sequence[str]
    scores: Mapping[str, Mapping[str, float]]
    """By split, then by metric."""

    def value(self, column: Score) -> float | None:
        return self.scores.get(column.split, {}).get(column.metric)


@dataclass(frozen=True)
class ScoreTable:
    """Columns of text, of which the first two identify a row, and then columns of scores."""

    text_headings: Sequence[str]
    columns: Sequence[Score]
    rows: Sequence[Row]

    @property
    def headings(self) -> list[str]:
        scores = (f"{column.split} {column.metric}" for column in self.columns)
        return [*self.text_headings, *scores]

    @property
    def cells(self) -> list[list[str]]:
        return [
            [*row.texts, *(_figures(row.value(column)) for column in self.columns)]
            for row in self.rows
        ]

    def as_markdown(self) -> str:
        rule = [":--"] * len(self.text_headings) + ["--:"] * len(self.columns)
        head, *body = ([*map(for_markdown, cells)] for cells in [self.headings, *self.cells])
        return "".join(f"| {' | '.join(cells)} |\n" for cells in [head, rule, *body])

    def as_csv(self) -> str:
        """Return the scores unrounded. A missing one is an empty cell."""
        text = io.StringIO()
        writer = csv.writer(text, lineterminator="\n")
        writer.writerow(map(for_csv, self.headings))
        for row in self.rows:
            writer.writerow([*map(for_csv, row.texts), *map(row.value, self.columns)])
        return text.getvalue()

    def as_latex(self, caption: str, label: str) -> str:
        """Return `table` environments that need only booktabs. `caption` is LaTeX already.

        Columns that do not fit go into a further block below, and rows into a further table.
        """
        blocks = list(self.blocks(_LINE_WIDTH, _TEXT_WIDTH))
        floats = []
        for at, rows in enumerate(self._pages(len(blocks))):
            title = rf"Further rows of Table~\ref{{{label}}}." if at else caption
            tabulars = (self._tabular(rows, texts, columns) for texts, columns in blocks)
            floats.append(latex_float(title, "" if at else label, *tabulars))
        return "\n".join(floats)

    def _width(self, at: int) -> int:
        texts = [self.text_headings[at], *(row.texts[at] for row in self.rows)]
        return max(map(printed_length, texts))

    def blocks(self, width: int, text_width: int) -> Iterator[tuple[int, list[Score]]]:
        """Divide the columns into blocks of `width` characters. A split stays whole if it fits.

        Text wraps at `text_width`. Yield each block's number of text columns, and its scores.
        """

        def fits(columns: Sequence[Score]) -> bool:
            widths = [min(self._width(at), text_width) for at in range(texts)]
            widths += [min(max(len(column.title), 6), _TEXT_WIDTH) + 1 for column in columns]
            return sum(widths) + _COLUMN_GAP * len(widths) <= width

        texts, block = len(self.text_headings), list[Score]()
        for _, of_split in groupby(self.columns, lambda column: column.split):
            columns = list(of_split)
            for column in columns:
                if block and not fits([*block, *(columns if column is columns[0] else [column])]):
                    yield texts, block
                    texts, block = min(texts, 2), []
                block.append(column)
        yield texts, block

    def _pages(self, blocks: int) -> Iterator[list[Row]]:
        page: list[Row] = []
        room = _LINES_PER_FLOAT // blocks - 3
        for row in self.rows:
            lines = 1 + max(map(printed_length, row.texts)) // _TEXT_WIDTH
            if page and lines > room:
                yield page
                page, room = [], _LINES_PER_FLOAT // blocks - 3
            page.append(row)
            room -= lines
        yield page

    def _tabular(self, rows: Sequence[Row], texts: int, columns: Sequence[Score]) -> str:
        splits, rules, start = [], "", texts + 1
        for split, of_split in groupby(column.split for column in columns):
            count = len(list(of_split))
            splits.append(rf"\multicolumn{{{count}}}{{c}}{{{for_latex(split.capitalize())}}}")
            rules += rf"\cmidrule(lr){{{start}-{start + count - 1}}}"
            start += count
        headings = [text[0].upper() + text[1:] for text in self.text_headings[:texts]]
        headings += [column.title for column in columns]
        head = [latex_row([""] * texts + splits) + rules] if columns else []
        head.append(latex_row([*map(latex_cell, headings)]))
        body = [
            [*map(latex_cell, row.texts[:texts]), *(_number(row.value(c)) for c in columns)]
            for row in rows
        ]
        return latex_tabular("l" * texts + "c" * len(columns), head, body)


def printed_length(text: str) -> int:
    """Estimate a text's width, in digits. A letter that LaTeX lacks is printed as a code point."""
    wide = sum(letter.isupper() or letter in "mw%&#@" for letter in text)
    return len(text) + wide // 2 + 8 * for_latex(text).count("(U+")


def latex_cell(text: str, width: int = _TEXT_WIDTH) -> str:
    """Return a table's cell, which wraps if the text is longer than `width` characters."""
    if printed_length(text) <= width:
        return "--" if text == MISSING else for_latex(text)
    box = rf"\parbox[t]{{{width / _LINE_WIDTH:.2f}\linewidth}}"
    return rf"{box}{{\raggedright {for_latex(text, breakable=True)}\strut}}"


def latex_row(cells: Sequence[str]) -> str:
    return " & ".join(cells) + r" \\"


def latex_tabular(alignment: str, head: Sequence[str], body: Sequence[Sequence[str]]) -> str:
    """Return a `tabular` of the finished lines `head`, and the cells `body`."""
    lines = [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", *head, r"\midrule"]
    return "\n".join([*lines, *map(latex_row, body), r"\bottomrule", r"\end{tabular}"])


def latex_float(caption: str, label: str, *tabulars: str) -> str:
    """Return a `table` with its caption above, as CEUR sets it."""
    lines = [
        r"\begin{table}[!htbp]",
        rf"\caption{{{caption}}}" + (rf"\label{{{label}}}" if label else ""),
        r"\smallskip\centering\footnotesize\setlength{\tabcolsep}{4pt}",
        "\n\\par\\medskip\n".join(tabulars),
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def _figures(value: float | None) -> str:
    return MISSING if value is None else f"{value:.4f}"


def _number(value: float | None) -> str:
    return "--" if value is None else f"{value:.4f}".replace("-", "$-$")
