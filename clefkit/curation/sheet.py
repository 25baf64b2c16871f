"""A CSV file of any columns, as other data sets ship them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from clefkit.api import Reporter
from clefkit.data.findings import Findings, bullets, fatal
from clefkit.data.ids import is_image_name
from clefkit.data.records import read_records, split_cells, split_lines
from clefkit.data.shape import ABOVE_HEADER, DELIMITERS
from clefkit.data.text import read_text
from clefkit.errors import ClefkitError

NO_ROWS = fatal("it needs rows of two columns or more: an image file, and its labels")
RAGGED = fatal("a row does not have the header's number of cells")
REPEATED_COLUMN = fatal("two columns have the same name")

_LINES_SEARCHED = 50


@dataclass(frozen=True)
class Sheet:
    path: Path
    lines: Sequence[int]
    """The line on which each row starts."""
    columns: dict[str, Sequence[str]]
    """Each column's cells, by its heading or, in a file with no header, its number from 1."""


def read_sheet(path: Path, reporter: Reporter) -> Sheet:
    findings = Findings()
    lines = split_lines(read_text(path, findings).content, findings)
    delimiter, start = _find_table(lines)
    for at in range(start):
        findings.add(ABOVE_HEADER, at + 1)
    records = [
        (line, [cell.strip() for cell in cells])
        for line, cells in read_records(lines, start, delimiter, "csv", findings)
        if "".join(cells).strip()
    ]
    header = records[0][1] if records else []
    if any(map(is_image_name, header)):
        header = [str(number + 1) for number in range(len(header))]
    rows = {line: cells for line, cells in records if cells != header}
    if not findings.fatal and (len(header) < 2 or not rows):
        findings.add(NO_ROWS)
    for line, cells in rows.items():
        if len(header) > 1 and (len(cells) < len(header) or any(cells[len(header) :])):
            findings.add(RAGGED, line, f"{len(cells)} for {len(header)}")
    for name, count in Counter(filter(None, header)).items():
        if count > 1:
            findings.add(REPEATED_COLUMN, detail=name)
    if findings.fatal:
        raise ClefkitError(f"{path} cannot be used:{bullets(findings.fatal)}")
    for finding in findings:
        if finding.cause.inferred:
            reporter.warn(f"{path}: {finding}")
    columns = zip(header, zip(*rows.values(), strict=False), strict=False)
    return Sheet(path, list(rows), {name: cells for name, cells in columns if name})


def _find_table(lines: Sequence[str]) -> tuple[str, int]:
    """Return the delimiter that gives the most lines one width, and the table's first line."""
    best = (0, ",", 0)
    for delimiter in DELIMITERS:
        rows = [split_cells(line, delimiter) for line in lines[:_LINES_SEARCHED]]
        widths = Counter(len(cells) for cells in rows if len(cells) > 1)
        for width, count in widths.most_common(1):
            starts = (at for at, cells in enumerate(rows) if _opens_table(cells, width))
            if count > best[0] and (start := next(starts, None)) is not None:
                best = (count, delimiter, start)
    return best[1:]


def _opens_table(cells: Sequence[str], width: int) -> bool:
    filled = [cell.strip() for cell in cells if cell.strip()]
    return any(map(is_image_name, filled)) or (len(filled) > 1 and len(cells) == width)
