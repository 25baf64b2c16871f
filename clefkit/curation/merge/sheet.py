"""Reads another data set's CSV file, whatever its columns, as cells by heading."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from clefkit.api import Reporter
from clefkit.data.ids import is_image_name
from clefkit.data.tables.cells import Cells, read_cells
from clefkit.data.tables.findings import Findings, bullets, fatal
from clefkit.data.tables.shape import ABOVE_HEADER
from clefkit.errors import ClefkitError

NO_ROWS = fatal("it needs rows of two columns or more: an image file, and its labels")
RAGGED = fatal("a row does not have the header's number of cells")
REPEATED_COLUMN = fatal("two columns have the same name")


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
    if findings.fatal:
        raise ClefkitError(f"{path} cannot be used:{bullets(findings.fatal)}")
    for finding in findings:
        reporter.warn(f"{path}: {finding}")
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
