"""Works out how a table is laid out: its delimiter, header and columns."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from clefkit.api import Task
from clefkit.data.findings import Cause, Findings, fatal
from clefkit.data.records import Quoting, split_cells

DELIMITERS = {",": "commas", "\t": "tabs", ";": "semicolons", "|": "pipes"}
HEADERS: dict[Task, tuple[str, str]] = {"concepts": ("ID", "CUIs"), "captions": ("ID", "Caption")}

ABOVE_HEADER = Cause("lines above the header or the first row", inferred=True)
EXTRA_COLUMNS = Cause("extra columns")
INDEX_COLUMN = Cause("an index column, as pandas writes without index=False")
SWAPPED_COLUMNS = Cause("the ID is not the first column")
AMBIGUOUS_COLUMNS = fatal("several columns could hold the labels; keep the ID and one of them")

_LINES_SEARCHED = 50
ID_NAMES = {"id", "ids", "imageid", "image", "imagename", "filename", "file"}
TASK_OF_NAME: dict[str, Task] = {
    **dict.fromkeys(("cuis", "cui", "concepts", "concept", "tags"), "concepts"),
    **dict.fromkeys(("caption", "captions"), "captions"),
}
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
    """The columns up to the last named one. A spreadsheet pads the header to its longest row."""
    id_column: int = 0
    value_column: int = 1
    task: Task | None = None
    """The task that the header names."""


def find_shape(lines: Sequence[str], wanted: Task | None, findings: Findings) -> Shape:
    head = lines[:_LINES_SEARCHED]
    for index, line in enumerate(head):
        for delimiter in DELIMITERS:
            # A lone word heads a list of IDs only at the top; lower down it may end a caption.
            cells = split_cells(line, delimiter)
            if is_header(cells) and (len(cells) > 1 or index == 0) and not _DATA_ROW.match(line):
                return _shape_from_header(head, index, delimiter, wanted, findings)
    votes = Counter(match[1] for line in head if (match := _DATA_ROW.match(line)))
    delimiter = max(DELIMITERS, key=lambda mark: (votes[mark], sum(mark in row for row in head)))
    first_row = _after_title(head, delimiter) if votes[delimiter] else 0
    for at in range(first_row):
        findings.add(ABOVE_HEADER, at + 1)
    quoted_ids = any(line.startswith('"') for line in head[first_row : first_row + 1])
    # With no header, pipes are the format of 2021 to 2023, and tabs the tables of 2021 or ROCO.
    by_delimiter: dict[str, Quoting] = {} if quoted_ids else {"|": "none", "\t": "within-line"}
    quoting = by_delimiter.get(delimiter, "csv")
    return Shape(delimiter=delimiter, quoting=quoting, quoted_ids=quoted_ids, first_row=first_row)


def _after_title(head: Sequence[str], delimiter: str) -> int:
    """With no header to go by, a title is a leading line of several words and no other cell."""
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
    head: Sequence[str], index: int, delimiter: str, wanted: Task | None, findings: Findings
) -> Shape:
    names = [plain_heading(cell) for cell in split_cells(head[index], delimiter)]
    id_column = names.index("id" if "id" in names else next(n for n in names if n in ID_NAMES))
    others = [at for at, name in enumerate(names) if name and at != id_column]
    known = [at for at in others if names[at] in TASK_OF_NAME]
    choices = [at for at in known if TASK_OF_NAME[names[at]] == wanted] or known or others
    if len(choices) > 1:
        findings.add(AMBIGUOUS_COLUMNS, index + 1, head[index])
    value_column = choices[0] if choices else id_column + 1

    if min(id_column, value_column) > 0 and names[0] in ("", "index", "unnamed:0"):
        findings.add(INDEX_COLUMN, index + 1)
    elif len(names) > 2:
        findings.add(EXTRA_COLUMNS, index + 1)
    if value_column < id_column:
        findings.add(SWAPPED_COLUMNS, index + 1)

    first_row = next((at for at in range(index) if _is_row(head[at], delimiter)), index)
    for at in range(first_row):
        findings.add(ABOVE_HEADER, at + 1)
    # Read again with its spaces, which the official check does not forgive.
    header = tuple(cell.strip('"') for cell in head[index].split(delimiter))
    return Shape(
        delimiter=delimiter,
        quoted_ids=any(line.startswith('"') for line in head[index + 1 : index + 2]),
        first_row=first_row,
        header=header,
        header_line=index + 1,
        width=max(value_column, *(at for at, name in enumerate(names) if name)) + 1,
        id_column=id_column,
        value_column=value_column,
        task=TASK_OF_NAME.get(names[value_column]) if choices else None,
    )


def _is_row(line: str, delimiter: str) -> bool:
    """Tell a title from data, which stands above the header when shards were joined."""
    match = _DATA_ROW.match(line)
    return bool(match and match[1] == delimiter and line[match.end() :].strip(delimiter + ' "'))
