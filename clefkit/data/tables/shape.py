"""Works out how a table is laid out: its delimiter, its header and its column of IDs."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from clefkit.api import Task
from clefkit.data.ids import IMAGE_ENDINGS
from clefkit.data.tables.findings import Cause, Findings
from clefkit.data.tables.records import Quoting, split_cells

DELIMITERS = {",": "commas", "\t": "tabs", ";": "semicolons", "|": "pipes"}
HEADERS: dict[Task, tuple[str, str]] = {"concepts": ("ID", "CUIs"), "captions": ("ID", "Caption")}

ABOVE_HEADER = Cause("lines above the header or the first row", inferred=True)

LINES_SEARCHED = 50
ID_NAMES = {"id", "ids", "imageid", "image", "imagename", "filename", "file"}
TASK_OF_NAME: dict[str, Task] = {
    **dict.fromkeys(("cuis", "cui", "concepts", "concept", "tags"), "concepts"),
    **dict.fromkeys(("caption", "captions"), "captions"),
}
_FILE_NAME = re.compile(rf"[^\s,;|]+({'|'.join(map(re.escape, IMAGE_ENDINGS))})", re.IGNORECASE)
_DATA_ROW = re.compile(r'\s*"?(?=[^\s,;|"]*\d)[^\s,;|"]+"? *([,;|\t])')


@dataclass(frozen=True, kw_only=True)
class Shape:
    delimiter: str
    quoting: Quoting = "csv"
    quoted_ids: bool = False
    first_row: int = 0
    """The index of the line where the rows start."""
    header: tuple[str, ...] | None = None
    header_line: int | None = None
    width: int = 2
    """The column count up to the last named column. Spreadsheets pad headers with empty cells."""
    id_column: int = 0
    value_column: int = 1
    task: Task | None = None
    """The task that the header names."""


def find_shape(lines: Sequence[str], findings: Findings) -> Shape:
    """Find the delimiter, the header and the IDs. `choose_column` then finds the labels."""
    head = lines[:LINES_SEARCHED]
    for index, line in enumerate(head):
        for delimiter in DELIMITERS:
            # A lone word heads a list of IDs only at the top; lower down it may end a caption.
            cells = split_cells(line, delimiter)
            if is_header(cells) and (len(cells) > 1 or index == 0) and not _DATA_ROW.match(line):
                return _shape_from_header(head, index, delimiter, findings)
    votes = Counter(match[1] for line in head if (match := _DATA_ROW.match(line)))
    delimiter = max(DELIMITERS, key=lambda mark: _evidence(head, mark, votes[mark]))
    first_row = _after_title(head, delimiter) if votes[delimiter] else 0
    for at in range(first_row):
        findings.add(ABOVE_HEADER, at + 1)
    quoted_ids = any(line.startswith('"') for line in head[first_row : first_row + 1])
    # With no header, pipes mean a submission of 2021 to 2023, and tabs a table of 2021 or ROCO.
    by_delimiter: dict[str, Quoting] = {} if quoted_ids else {"|": "none", "\t": "within-line"}
    quoting = by_delimiter.get(delimiter, "csv")
    return Shape(delimiter=delimiter, quoting=quoting, quoted_ids=quoted_ids, first_row=first_row)


def _evidence(head: Sequence[str], delimiter: str, after_ids: int) -> tuple[int, int, int]:
    """Rank a delimiter by three counts of lines: with a file name, after an ID, of equal width."""
    rows = [cells for line in head if len(cells := split_cells(line, delimiter)) > 1]
    with_file = sum(any(map(_FILE_NAME.fullmatch, cells)) for cells in rows)
    return with_file, after_ids, max(Counter(map(len, rows)).values(), default=0)


def _after_title(head: Sequence[str], delimiter: str) -> int:
    """Return the first line after any title: leading lines of several words and one cell."""
    first_row = 0
    for at, line in enumerate(head):
        if delimiter not in line and " " in line.strip():
            first_row = at + 1
        elif line.strip():
            break
    return first_row


def is_header(cells: Sequence[str]) -> bool:
    names = [plain_heading(cell) for cell in cells if cell.strip()]
    if any(name in TASK_OF_NAME or name == "attribution" for name in names):
        return any(name in ID_NAMES for name in names)
    return bool(names) and names[0] in ID_NAMES and not any(map(str.isdigit, "".join(names)))


def plain_heading(name: str) -> str:
    return re.sub(r"[\s_\-\"'#\ufeff]", "", name).lower()


def _shape_from_header(
    head: Sequence[str], index: int, delimiter: str, findings: Findings
) -> Shape:
    names = [plain_heading(cell) for cell in split_cells(head[index], delimiter)]
    id_column = names.index("id" if "id" in names else next(n for n in names if n in ID_NAMES))
    first_row = next((at for at in range(index) if _is_row(head[at], delimiter)), index)
    for at in range(first_row):
        findings.add(ABOVE_HEADER, at + 1)
    # Split again to keep the spaces, which the official check rejects.
    header = tuple(cell.strip('"') for cell in head[index].split(delimiter))
    return Shape(
        delimiter=delimiter,
        quoted_ids=any(line.startswith('"') for line in head[index + 1 : index + 2]),
        first_row=first_row,
        header=header,
        header_line=index + 1,
        id_column=id_column,
    )


def _is_row(line: str, delimiter: str) -> bool:
    """Tell a data row from a title. Rows lie above the header where shards were concatenated."""
    match = _DATA_ROW.match(line)
    return bool(match and match[1] == delimiter and line[match.end() :].strip(delimiter + ' "'))
