"""Reads another data set's CSV file, whatever its columns, and finds its files and labels."""

import ast
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from clefkit.api import Reporter
from clefkit.data.ids import first_few, is_image_name
from clefkit.data.tables.findings import Findings, fatal
from clefkit.data.tables.lookups import Cells, read_cells
from clefkit.data.tables.shape import ABOVE_HEADER
from clefkit.errors import ClefkitError, UsageError, did_you_mean

NO_ROWS = fatal("it needs rows of two columns or more: an image file, and its labels")
RAGGED = fatal("a row does not have the header's number of cells")
REPEATED_COLUMN = fatal("two columns have the same name")

CUI = re.compile(r"C[0-9]{7}", re.IGNORECASE)

_FILE_HEADING = re.compile(r"id|image ?(id|name|index)?|file ?(name)?|path")
_LABEL_HEADING = re.compile(r"(finding )?labels?|findings?|class(es)?|tags?|concepts?|cuis?")
_MISSING = ("", "nan", "na", "n/a", "#n/a", "null")
_FAILED_FORMULA = re.compile(r"#(DIV/0|NULL|NUM|REF|VALUE|SPILL|CALC|ERROR)!|#NAME\?")
_FLAG_OF_WORD = {**dict.fromkeys((*_MISSING, "false", "no"), 0), "true": 1, "yes": 1}


@dataclass(frozen=True)
class Sheet:
    path: Path
    lines: Sequence[int]
    """The line on which each row starts."""
    columns: dict[str, Sequence[str]]
    """Each column's cells, by its heading or, in a file with no header, its number from 1."""


def read_sheet(path: Path, encoding: str | None, reporter: Reporter) -> Sheet:
    cells, findings = read_cells(path, encoding, reporter=reporter), Findings()
    start = 0 if cells.header else _after_titles(cells)
    for line in cells.lines[:start]:
        findings.add(ABOVE_HEADER, line)
    records = dict(zip(cells.lines[start:], cells.rows[start:], strict=True))
    header = cells.header or next(iter(records.values()), [])
    if any(map(is_image_name, header)):
        header = [str(number + 1) for number in range(len(header))]
    rows = {line: row for line, row in records.items() if row != header}
    if len(header) < 2 or not rows:
        findings.add(NO_ROWS)
    for line, row in rows.items():
        if len(header) > 1 and (len(row) < len(header) or any(row[len(header) :])):
            findings.add(RAGGED, line, f"{len(row)} for {len(header)}")
    for name, count in Counter(filter(None, header)).items():
        if count > 1:
            findings.add(REPEATED_COLUMN, detail=name)
    findings.require_usable(path, reporter)
    columns = zip(header, zip(*rows.values(), strict=False), strict=False)
    return Sheet(path, list(rows), {name: column for name, column in columns if name})


def _after_titles(cells: Cells) -> int:
    """Skip titles: find the first row with an image, or of the usual width with several cells."""
    widths = Counter(len(row) for row in cells.rows if len(row) > 1)
    usual = max(widths, key=widths.__getitem__, default=0)
    starts = (
        at
        for at, row in enumerate(cells.rows)
        if any(map(is_image_name, row)) or (len(row) == usual and sum(map(bool, row)) > 1)
    )
    return next(starts, 0)


def plain_name(name: str) -> str:
    """Normalise a name's case, underscores and spaces, for comparison."""
    return " ".join(name.casefold().replace("_", " ").split())


def file_column(sheet: Sheet, stated: str | None) -> str:
    if stated:
        return _column(sheet, stated)
    found = [
        name
        for name, cells in sheet.columns.items()
        if 2 * sum(map(is_image_name, cells)) > len(cells)
    ] or [name for name in sheet.columns if _FILE_HEADING.fullmatch(plain_name(name))]
    if len(found) != 1:
        raise _unclear_column(sheet, "names the image files", "files=COLUMN")
    return found[0]


def label_columns(sheet: Sheet, files: str, stated: str | None, reporter: Reporter) -> list[str]:
    if stated:
        names = [stated] if stated in sheet.columns else stated.split(",")
        return [_column(sheet, name) for name in names]
    others = [name for name, cells in sheet.columns.items() if name != files and any(cells)]
    headed = [name for name in others if _LABEL_HEADING.fullmatch(plain_name(name))]
    flagged = [name for name in others if _is_mostly_flags(sheet.columns[name])]
    chosen = headed or flagged or others
    if len(chosen) != 1 and (headed or not flagged):
        raise _unclear_column(sheet, "holds the labels", "labels=COLUMN,COLUMN")
    unused = [name for name in others if name not in chosen]
    reporter.note(
        f"{sheet.path.name}: labels from {first_few(chosen)}"
        + (f"; not from {first_few(unused)}." if unused else ".")
    )
    return chosen


def read_labels(
    sheet: Sheet, column: str, separator: str | None, reporter: Reporter, *, alone: bool
) -> list[list[str]]:
    """Return each row's labels from one column. `alone` says that it is the only label column."""
    cells = sheet.columns[column]
    holds_classes = alone and separator is not None and None in map(_flag, cells)
    is_text = holds_classes or _LABEL_HEADING.fullmatch(plain_name(column))
    if _is_mostly_flags(cells) and not is_text:
        return _read_flags(sheet, column, reporter)
    if separator is None:
        texts = [cell for cell in cells if not _is_list(cell)]
        separator = next((mark for mark in "|;," if any(mark in text for text in texts)), "|")
        if separator == ",":
            reporter.note(f"{sheet.path.name}: commas separate labels. If not, add separator=|.")
    labels = []
    for line, cell in zip(sheet.lines, cells, strict=True):
        if _FAILED_FORMULA.fullmatch(cell):
            raise ClefkitError(
                f"{sheet.path}: line {line}: '{column}' holds {cell}, which a spreadsheet writes "
                "for a failed formula. Mend the cell, or empty it."
            )
        try:
            labels.append(_split(cell, separator))
        except (ValueError, SyntaxError):
            raise ClefkitError(
                f"{sheet.path}: line {line}: '{column}' is not a list of quoted labels: {cell}"
            ) from None
    return labels


def _read_flags(sheet: Sheet, column: str, reporter: Reporter) -> list[list[str]]:
    flags = list(map(_flag, sheet.columns[column]))
    if None in flags:
        at = flags.index(None)
        raise ClefkitError(
            f"{sheet.path}: line {sheet.lines[at]}: '{column}' holds {sheet.columns[column][at]}, "
            "where 1, 0, -1 or nothing is needed. Mend it, or name the columns that hold labels, "
            f"as in {sheet.path.name}:labels=COLUMN,COLUMN. If the numbers are classes, give "
            f"'{sheet.path.name}:labels={column},separator=|'."
        )
    if -1 in flags:
        reporter.note(f"{sheet.path.name}: -1 under '{column}' is the label 'uncertain {column}'.")
    return [[column if flag == 1 else f"uncertain {column}"] if flag else [] for flag in flags]


def _split(cell: str, separator: str) -> list[str]:
    if cell.lower() in _MISSING:
        return []
    if CUI.search(cell) and not re.search(r"\w", CUI.sub("", cell)):
        return CUI.findall(cell)
    if _is_list(cell):
        # NumPy prints a list with no commas, and Python would read its items as one string.
        parts = _flatten(ast.literal_eval(re.sub(r"(['\"])\s+(['\"])", r"\1,\2", cell)))
    else:
        parts = cell.split(separator)
    return [" ".join(part.split()) for part in parts if plain_name(part)]


def _flatten(value: object) -> list[str]:
    if isinstance(value, list):
        return [part for item in value for part in _flatten(item)]
    return [str(value)]


def _is_list(cell: str) -> bool:
    return cell.startswith("[") and cell.endswith("]")


def _flag(cell: str) -> int | None:
    if (word := cell.lower()) in _FLAG_OF_WORD:
        return _FLAG_OF_WORD[word]
    try:
        number = float(cell.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        return None
    return int(number) if number in (-1, 0, 1) else None


def _is_mostly_flags(cells: Sequence[str]) -> bool:
    """Say whether most cells are 1, 0 or -1. Most, so that a mistyped one gives an error."""
    filled = [cell for cell in cells if cell.lower() not in _MISSING]
    return 2 * sum(_flag(cell) is not None for cell in filled) > len(filled)


def _column(sheet: Sheet, stated: str) -> str:
    matches = [name for name in sheet.columns if plain_name(name) == plain_name(stated)]
    if not matches:
        hint = did_you_mean(stated, sheet.columns)
        raise UsageError(f"{sheet.path} has no column '{stated}'. {hint}")
    return stated if stated in matches else matches[0]


def _unclear_column(sheet: Sheet, what: str, option: str) -> ClefkitError:
    return ClefkitError(
        f"It is not clear which column of {sheet.path} {what}. Say so, as in "
        f"{sheet.path.name}:{option}. Its columns are: {', '.join(sheet.columns)}."
    )
