"""Works out how a table is laid out: its delimiter, header, ID column and label column."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from clefkit.api import Task
from clefkit.data.ids import IMAGE_ENDINGS
from clefkit.data.tables.findings import Cause, Findings, doubt, fatal
from clefkit.data.tables.text import Quoting, split_cells

DELIMITERS = {",": "commas", "\t": "tabs", ";": "semicolons", "|": "pipes"}
HEADERS: dict[Task, tuple[str, str]] = {"concepts": ("ID", "CUIs"), "captions": ("ID", "Caption")}

ABOVE_HEADER = Cause("lines above the header or the first row", inferred=True)

LINES_SEARCHED = 50
ID_NAMES = {"id", "ids", "imageid", "image", "imagename", "filename", "file"}
INDEX_NAMES = ("", "index", "unnamed:0")
"""The headings that pandas gives its index."""
TASK_OF_NAME: dict[str, Task] = {
    **dict.fromkeys(("cuis", "cui", "concepts", "concept", "tags"), "concepts"),
    **dict.fromkeys(("caption", "captions"), "captions"),
}
_FILE_NAME = re.compile(rf"[^\s,;|]+({'|'.join(map(re.escape, IMAGE_ENDINGS))})", re.IGNORECASE)
_DATA_ROW = re.compile(r'\s*"?(?=[^\s,;|"]*\d)[^\s,;|"]+"? *([,;|\t])')

_CHOOSE = "choose one with --column, as in `clefkit validate FILE --column NAME --fix OUT`"

EXTRA_COLUMNS = Cause("extra columns, which are not read")
INDEX_COLUMN = Cause("an index column, as pandas writes without index=False")
SWAPPED_COLUMNS = Cause("the ID is not the first column")
AMBIGUOUS_COLUMNS = fatal(f"several columns could hold the labels; {_CHOOSE}")
RIVAL_COLUMNS = fatal(f"several columns could hold the predictions; {_CHOOSE}")
"""Unlike `AMBIGUOUS_COLUMNS`, one column has the usual heading. Gold tables use that column."""
NO_SUCH_COLUMN = fatal("it has no column of the name given with --column")
ONLY_COLUMN = doubt("it has no column of the name given with --column, so its only one is read")

_LABEL_WORD = re.compile(
    r"pred\w*|generat\w+|hyp\w*|outputs?|candidates?|answer|gold|true|truth|refs?|references?"
    r"|target|gt|labels?|captions?|text"
)
_METADATA_WORD = re.compile(
    r"(attribution|author|comment|concept|cui|date|file|image|licen[cs]e|link|modality|model|name"
    r"|note|path|prompt|question|remark|source|strategy|time|title|type|url)s?"
)
_SCORE_WORD = re.compile(r"(score|prob|probabilitie|confidence|logit)s?")
# Shorter cells that mostly repeat are settings or categories.
_MIN_CAPTION_WORDS = 4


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


def mostly(answers: Iterable[object]) -> bool:
    """Say whether at least half are true. Half suffices, for one row under an unknown header."""
    listed = list(map(bool, answers))
    return bool(listed) and 2 * sum(listed) >= len(listed)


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


def choose_column(
    shape: Shape,
    header: Sequence[str],
    rows: Sequence[Sequence[str]],
    wanted: Task | None,
    stated: str | None,
    findings: Findings,
) -> Shape:
    """Return `shape` with its label column set, by the first `rows`. Two that fit are a fault."""
    names, line = list(map(plain_heading, header)), shape.header_line
    others = [at for at, name in enumerate(names) if name and at != shape.id_column]
    known = [at for at in others if names[at] in TASK_OF_NAME]
    choices = [at for at in known if TASK_OF_NAME[names[at]] == wanted] or known or others
    if chosen := [at for at in others if stated and names[at] == plain_heading(stated)]:
        choices = chosen
    elif stated and len(others) > 1:
        findings.add(NO_SUCH_COLUMN, line, _quoted_names(header, others))
    elif stated:
        findings.add(ONLY_COLUMN, line, _quoted_names(header, others))
    column = choices[0] if choices else shape.id_column + 1
    task = TASK_OF_NAME.get(names[column]) if choices else None

    has_index = min(shape.id_column, column) > 0 and names[0] in INDEX_NAMES
    extra = [at for at in others if at != column and not (at == 0 and has_index)]
    rivals = [at for at in extra if task and _could_hold(task, header[at], _cells(rows, at))]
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


def _could_hold(task: Task, heading: str, cells: Sequence[str]) -> bool:
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", heading)]
    have_cuis = mostly(re.search(r"[Cc]\d{7}", cell) for cell in cells if len(cell) > 2)
    if task == "concepts":
        return have_cuis and not any(map(_SCORE_WORD.fullmatch, words))
    if have_cuis or not mostly(re.search(r"[^\W\d]{2}", cell) for cell in cells):
        return False
    if any(map(_LABEL_WORD.fullmatch, words)):
        return True
    if words and all(map(_METADATA_WORD.fullmatch, words)):
        return False
    lengths = [len(re.findall(r"[^\W\d]{2,}", cell)) for cell in cells]
    vary = 2 * len(set(cells)) > len(cells)
    return mostly(length >= (2 if vary else _MIN_CAPTION_WORDS) for length in lengths)


def _cells(rows: Sequence[Sequence[str]], column: int) -> list[str]:
    return [cell for row in rows if column < len(row) and (cell := row[column].strip())]


def _quoted_names(header: Sequence[str], columns: Sequence[int]) -> str:
    return ", ".join(f"'{header[at].strip()}'" for at in columns)
