"""A table as bare cells, for those that hold something other than one label for each image."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from clefkit.data.findings import Findings, bullets
from clefkit.data.ids import without_ending
from clefkit.data.records import read_records, split_lines
from clefkit.data.shape import Shape, find_shape, plain_heading
from clefkit.data.text import read_text
from clefkit.errors import ClefkitError


@dataclass(frozen=True)
class Cells:
    shape: Shape
    rows: list[list[str]]
    """A header that names no column of IDs is not known as one, and is the first row."""

    @property
    def headings(self) -> list[str]:
        return [plain_heading(cell) for cell in self.shape.header or ()]

    @property
    def ids(self) -> list[str]:
        cells = self.column(self.shape.id_column)
        return [without_ending(cell.replace("\\", "/").rpartition("/")[2]) for cell in cells]

    def column(self, index: int) -> list[str]:
        return [row[index] if index < len(row) else "" for row in self.rows]


def read_cells(path: Path, lines: int | None = None) -> Cells:
    """Read a file's rows, or only those of its first `lines`, whose faults are then passed over."""
    findings = Findings()
    text = split_lines(read_text(path, findings).content, findings)[:lines]
    # No column is chosen here, so it is no fault that several could hold labels.
    shape = find_shape(text, None, Findings())
    records = read_records(text, shape.first_row, shape.delimiter, shape.quoting, findings)
    rows = [
        [cell.strip() for cell in cells] for line, cells in records if line != shape.header_line
    ]
    if findings.fatal and not lines:
        raise ClefkitError(f"{path} cannot be used:{bullets(findings.fatal)}")
    return Cells(shape, [row for row in rows if any(row)])


def mostly(answers: Iterable[object]) -> bool:
    """Say whether at least half are true. One row and an unknown header are half."""
    listed = list(map(bool, answers))
    return bool(listed) and 2 * sum(listed) >= len(listed)
