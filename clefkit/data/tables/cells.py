"""Reads a table as plain cells, for tables that do not hold one label for each image."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from clefkit.api import Reporter
from clefkit.data.ids import without_ending
from clefkit.data.tables.findings import Findings, bullets
from clefkit.data.tables.records import read_records, split_lines
from clefkit.data.tables.shape import Shape, find_shape, plain_heading
from clefkit.data.tables.text import read_text
from clefkit.errors import ClefkitError


@dataclass(frozen=True)
class Cells:
    path: Path
    shape: Shape
    header: list[str]
    """Empty unless it names a column of IDs. Any other header is the first of `rows`."""
    rows: list[list[str]]
    lines: list[int]
    """The line on which each row starts."""

    @property
    def headings(self) -> list[str]:
        return list(map(plain_heading, self.header))

    @property
    def ids(self) -> list[str]:
        cells = self.column(self.shape.id_column)
        return [without_ending(cell.replace("\\", "/").rpartition("/")[2]) for cell in cells]

    def column(self, index: int) -> list[str]:
        return [row[index] if index < len(row) else "" for row in self.rows]

    def pairs(self) -> dict[str, str]:
        """Map the first column to the second. The table must have a header, recognised or not."""
        rows = self.rows if self.header else self.rows[1:]
        return {row[0]: row[1] for row in rows if len(row) > 1}


def read_cells(
    path: Path,
    encoding: str | None = None,
    *,
    reporter: Reporter | None = None,
    lines: int | None = None,
) -> Cells:
    """Read a file's rows. With `lines`, read only that many lines and ignore their faults.

    `reporter` is warned of every guess, such as that of the encoding.
    """
    findings = Findings()
    content, _ = read_text(path, findings, encoding)
    text = split_lines(content, findings)[:lines]
    shape = find_shape(text, findings)
    # Only the submissions of 2021 to 2023 have no quoting at all.
    quoting = "csv" if shape.quoting == "none" else shape.quoting
    records = {
        line: [cell.strip() for cell in cells]
        for line, cells in read_records(text, shape.first_row, shape.delimiter, quoting, findings)
        if "".join(cells).strip()
    }
    if findings.fatal and not lines:
        raise ClefkitError(f"{path} cannot be used:{bullets(findings.fatal)}")
    for finding in findings:
        if reporter and finding.cause.inferred:
            reporter.warn(f"{path}: {finding}")
    header = records.get(shape.header_line or 0, [])
    rows = {line: cells for line, cells in records.items() if cells != header}
    return Cells(path, shape, header, list(rows.values()), list(rows))


def mostly(answers: Iterable[object]) -> bool:
    """Say whether at least half are true. Half suffices, for one row under an unknown header."""
    listed = list(map(bool, answers))
    return bool(listed) and 2 * sum(listed) >= len(listed)
