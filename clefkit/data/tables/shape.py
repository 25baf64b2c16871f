"""Works out how a table is laid out: its delimiter, header, ID column and label column."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from clefkit.api import Task
from clefkit.data.ids import IMAGE_ENDINGS, id_of_file
from clefkit.data.tables.findings import Cause, Findings, doubt, fatal
from clefkit.data.tables.headings import (
    GOLD_WORD,
    INDEX_NAMES,
    LABEL_WORD,
    could_hold,
    filled_cells,
    has_cui,
    has_word,
    is_header,
    mostly,
    plain_heading,
    task_named,
)
from clefkit.data.tables.id_column import (
    KnownIds,
    Records,
    find_id_column,
    id_column_without_header,
    is_header_of,
    is_plainly_header,
    rival_id_columns,
)
from clefkit.data.tables.text import Lines, Quoting, read_records, split_cells

DELIMITERS = {",": "commas", "\t": "tabs", ";": "semicolons", "|": "pipes"}
HEADERS: dict[Task, tuple[str, str]] = {"concepts": ("ID", "CUIs"), "captions": ("ID", "Caption")}

ABOVE_HEADER = Cause("lines above the header or the first row", inferred=True)
GUESSED_HEADER = Cause("a line is read as the header, as it is unlike the rows", inferred=True)

LINES_SEARCHED = 50
_LATER_LINES_SAMPLED = 200
_FILE_NAME = re.compile(rf"[^\s,;|]+({'|'.join(map(re.escape, IMAGE_ENDINGS))})", re.IGNORECASE)
_DATA_ROW = re.compile(r'(?!\W*C\d{7};C\d{7})\s*"?(?=[^\s,;|"]*\d)[^\s,;|"]+"? *([,;|\t])')

_CHOOSE = "choose one with --column, as in `clefkit validate FILE --column NAME --fix OUT`"

EXTRA_COLUMNS = Cause("extra columns, which are not read")
INDEX_COLUMN = Cause("an index column, as pandas writes without index=False")
SWAPPED_COLUMNS = Cause("the ID is not the first column")
AMBIGUOUS_COLUMNS = fatal(f"several columns could hold the labels; {_CHOOSE}")
RIVAL_COLUMNS = fatal(f"several columns could hold the predictions; {_CHOOSE}")
"""Unlike `AMBIGUOUS_COLUMNS`, one column has the usual heading. Gold tables use that column."""
NO_ID_COLUMN = fatal("the column of image IDs cannot be told; give it the heading ID")
NO_SUCH_COLUMN = fatal("it has no column of the name given with --column")
ONLY_COLUMN = doubt("it has no column of the name given with --column, so its only one is read")


@dataclass(frozen=True, kw_only=True)
class Shape:
    delimiter: str
    quoting: Quoting = "csv"
    quoted_ids: bool = False
    first_row: int = 0
    """The index of the line where the rows start."""
    header: tuple[str, ...] | None = None
    """The header as it is spelled, with its spaces, which the official check rejects."""
    headings: tuple[str, ...] = ()
    """The header's cells."""
    header_line: int | None = None
    width: int = 2
    """The column count up to the last named column. Spreadsheets pad headers with empty cells."""
    id_column: int = 0
    value_column: int = 1
    task: Task | None = None
    """The task that the header names."""


def find_shape(source: Lines, findings: Findings, known: KnownIds = tuple) -> Shape:
    """Find the delimiter, the header and the IDs. `choose_column` then finds the labels."""
    lines, keys = source.lines, tuple(source.keys)
    if keys:
        shape = Shape(delimiter=",", header=keys, headings=keys)
    elif (shape_by_names := _shape_from_names(lines[:LINES_SEARCHED], findings)) is None:
        return _shape_from_rows(lines, findings, known())
    else:
        shape = shape_by_names
    is_usual = len(shape.headings) < 3 and any(map(task_named, shape.headings))
    rows = sample_rows(lines, shape)
    return replace(
        shape, id_column=find_id_column(shape.headings, rows, () if is_usual else known())
    )


def first_records(lines: Sequence[str], shape: Shape) -> dict[int, list[str]]:
    """Return by line the first records that are not blank, less the header."""
    head = lines[:LINES_SEARCHED]
    records = read_records(head, shape.first_row, shape.delimiter, shape.quoting, Findings())
    return {
        line: cells
        for line, cells in records
        if line != shape.header_line and "".join(cells).strip() and tuple(cells) != shape.headings
    }


def sample_rows(lines: Sequence[str], shape: Shape) -> list[list[str]]:
    """Return the first rows and some later ones: the IDs at hand may be those of a later split."""
    later = [split_cells(line, shape.delimiter) for line in _later_lines(lines)]
    return [*first_records(lines, shape).values(), *later]


def _later_lines(lines: Sequence[str]) -> Sequence[str]:
    return lines[LINES_SEARCHED :: len(lines) // _LATER_LINES_SAMPLED + 1]


def _shape_from_names(head: Sequence[str], findings: Findings) -> Shape | None:
    """Return the shape of a table whose header has the usual names."""
    for index, line in enumerate(head):
        is_in_quotes = sum(above.count('"') for above in head[:index]) % 2
        for delimiter in () if is_in_quotes else DELIMITERS:
            # A lone word heads a list of IDs only at the top; lower down it may end a caption.
            cells = split_cells(line, delimiter)
            if is_header(cells) and (len(cells) > 1 or index == 0) and not _DATA_ROW.match(line):
                first_row = next((at for at in range(index) if _is_row(head[at], delimiter)), index)
                return _with_header(head, index, first_row, delimiter, findings)
    return None


def _shape_from_rows(lines: Sequence[str], findings: Findings, known: Collection[str]) -> Shape:
    """Return the shape of a table that has no header, or one of any other spelling."""
    head = lines[:LINES_SEARCHED]
    shape = _without_header(head, known)
    records, rows = first_records(lines, shape), sample_rows(lines, shape)
    for at, (line, cells) in enumerate(records.items()):
        is_lone = not "".join(cells[1:]).strip() and id_of_file(cells[0]) not in known
        if is_lone and any(len(row) > 1 for row in rows):
            continue  # A title, if a header follows.
        below = [row for row in rows[at + 1 :] if row != cells]
        column = find_id_column(cells, below, known)
        if is_header_of(cells, below[:LINES_SEARCHED], column, known):
            if not is_plainly_header(cells):
                findings.add(GUESSED_HEADER, line, head[line - 1])
            if rivals := rival_id_columns(cells, below, column, known):
                findings.add(NO_ID_COLUMN, line, _quoted_names(cells, [*rivals, column]))
            shape = _with_header(head, line - 1, line - 1, shape.delimiter, findings)
            return replace(shape, id_column=column)
        break
    for at in range(shape.first_row):
        findings.add(ABOVE_HEADER, at + 1)
    return replace(shape, id_column=id_column_without_header(rows, known))


def _without_header(head: Sequence[str], known: Collection[str]) -> Shape:
    votes = Counter(match[1] for line in head if (match := _DATA_ROW.match(line)))
    delimiter = max(DELIMITERS, key=lambda mark: _evidence(head, mark, votes[mark], known))
    first_row = _after_title(head, delimiter) if votes[delimiter] else 0
    quoted_ids = any(line.startswith('"') for line in head[first_row : first_row + 1])
    # With no header, pipes mean a submission of 2021 to 2023, and tabs a table of 2021 or ROCO.
    by_delimiter: dict[str, Quoting] = {} if quoted_ids else {"|": "none", "\t": "within-line"}
    quoting = by_delimiter.get(delimiter, "csv")
    return Shape(delimiter=delimiter, quoting=quoting, quoted_ids=quoted_ids, first_row=first_row)


def _evidence(
    head: Sequence[str], delimiter: str, after_ids: int, known: Collection[str]
) -> tuple[int, int, int]:
    """Rank a delimiter by three counts of lines: naming an image, after an ID, of equal width."""

    def names_image(cell: str) -> bool:
        is_known = not cell.isdigit() and id_of_file(cell) in known
        return is_known or _FILE_NAME.fullmatch(cell) is not None

    rows = [cells for line in head if len(cells := split_cells(line, delimiter)) > 1]
    with_image = sum(any(map(names_image, cells)) for cells in rows)
    return with_image, after_ids, max(Counter(map(len, rows)).values(), default=0)


def _after_title(head: Sequence[str], delimiter: str) -> int:
    """Return the first line after any title: leading lines of several words and one cell."""
    first_row = 0
    for at, line in enumerate(head):
        if delimiter not in line and " " in line.strip():
            first_row = at + 1
        elif line.strip():
            break
    return first_row


def _with_header(
    head: Sequence[str], index: int, first_row: int, delimiter: str, findings: Findings
) -> Shape:
    for at in range(first_row):
        findings.add(ABOVE_HEADER, at + 1)
    return Shape(
        delimiter=delimiter,
        quoted_ids=any(line.startswith('"') for line in head[index + 1 : index + 2]),
        first_row=first_row,
        header=tuple(cell.strip('"') for cell in head[index].split(delimiter)),
        headings=tuple(split_cells(head[index], delimiter)),
        header_line=index + 1,
    )


def _is_row(line: str, delimiter: str) -> bool:
    """Tell a data row from a title. Rows lie above the header where shards were concatenated."""
    match = _DATA_ROW.match(line)
    return bool(match and match[1] == delimiter and line[match.end() :].strip(delimiter + ' "'))


def choose_column(
    shape: Shape, rows: Records, wanted: Task | None, stated: str | None, findings: Findings
) -> Shape:
    """Return `shape` with its label column set, by the first `rows`. Two that fit are a fault."""
    header = shape.headings or [f"column {at + 1}" for at in range(len(rows[0]))]
    names, line = list(map(plain_heading, header)), shape.header_line
    others = [at for at, name in enumerate(names) if name and at != shape.id_column]
    known = [at for at in others if task_named(header[at])]
    fitting = label_columns(header, rows, others, wanted)
    # Beside a column of gold labels, any other may hold the predictions, however they look.
    fitting = [] if any(has_word(header[at], GOLD_WORD) for at in fitting) else fitting
    choices = [at for at in known if task_named(header[at]) == wanted] or known or fitting or others
    if chosen := [at for at in others if stated and names[at] == plain_heading(stated)]:
        choices = chosen
    elif stated and len(others) > 1:
        findings.add(NO_SUCH_COLUMN, line, _quoted_names(header, others))
    elif stated:
        findings.add(ONLY_COLUMN, line, _quoted_names(header, others))
    column = choices[0] if choices else shape.id_column + 1
    task = task_named(header[column]) if choices else None

    has_index = min(shape.id_column, column) > 0 and names[0] in INDEX_NAMES
    extra = [at for at in others if at != column and not (at == 0 and has_index)]
    rivals = [at for at in extra if task and could_hold(task, header[at], filled_cells(rows, at))]
    if len(choices) > 1:
        findings.add(AMBIGUOUS_COLUMNS, line, _quoted_names(header, choices))
    elif rivals and not chosen:
        findings.add(RIVAL_COLUMNS, line, _quoted_names(header, [column, *rivals]))
    elif extra or len(names) > 2 + has_index:
        findings.add(EXTRA_COLUMNS, line, _quoted_names(header, extra))
    if has_index:
        findings.add(INDEX_COLUMN, line)
    if column < shape.id_column:
        findings.add(SWAPPED_COLUMNS, line)
    width = max(column, shape.id_column, *others) + 1
    return replace(shape, width=width, value_column=column, task=task)


def label_columns(
    header: Sequence[str], rows: Records, columns: Sequence[int], task: Task | None
) -> list[int]:
    """Return those of `columns` whose cells are CUIs or phrases, or words under a label heading."""
    cells = {at: filled_cells(rows, at) for at in columns}
    cuis = [at for at in columns if could_hold("concepts", header[at], cells[at])]
    texts = [
        at
        for at in columns
        if not mostly(map(has_cui, cells[at]))
        and (
            mostly(" " in cell for cell in cells[at])
            or could_hold("captions", header[at], cells[at])
            or (not cells[at] and has_word(header[at], LABEL_WORD))
        )
    ]
    return cuis if task == "concepts" else texts if task else sorted(cuis + texts)


def _quoted_names(header: Sequence[str], columns: Sequence[int]) -> str:
    return ", ".join(f"'{header[at].strip()}'" for at in columns)
