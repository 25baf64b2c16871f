"""The one reader of submissions, label tables and ID lists.

It reads what the file means, and records a finding for each departure from the clean format.
Callers decide which findings are errors.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from clefkit.api import Concepts, Label, Reporter, Task
from clefkit.data.ids import without_ending
from clefkit.data.tables.findings import Cause, Findings, Severity, bullets, doubt, fatal
from clefkit.data.tables.headings import is_header
from clefkit.data.tables.id_column import KnownIds
from clefkit.data.tables.shape import (
    AMBIGUOUS_COLUMNS,
    DELIMITERS,
    EXTRA_COLUMNS,
    GUESSED_HEADER,
    NO_SUCH_COLUMN,
    ONLY_COLUMN,
    RIVAL_COLUMNS,
    Shape,
    choose_column,
    find_shape,
    first_records,
)
from clefkit.data.tables.text import INNER_QUOTES, read_lines, read_records
from clefkit.errors import ClefkitError
from clefkit.tasks import TASKS

EMPTY_FILE = fatal("empty file: it has no rows")
BLANK_LINES = Cause("blank lines")
EMPTY_ROWS = Cause("empty rows")
REPEATED_HEADER = Cause("repeated header")
NO_LABELS = fatal("there is only one column: IDs with no concepts or captions")
NO_ID = fatal("a row has no ID")
PADDED_ID = Cause("spaces around an ID")
NO_DELIMITER = Cause("a row has only an ID, and no delimiter after it", inferred=True)
SCORE_COLUMN = fatal("every caption ends in a delimiter and a number; add a header to name columns")
UNNAMED_COLUMN = fatal("every row has a column that no header names; add a header, or drop it")
QUOTES_AMONG_COLUMNS = fatal("inner quotes are not doubled, so the columns cannot be told apart")
QUOTE_IN_ID = fatal("an ID has a stray quote, so the row was not split as it was meant")
FOLDER_IN_ID = Cause("IDs have a folder before them")
FILE_ENDING = Cause("IDs have a file ending")
REPEATED_ROW = Cause("repeated ID, with the same label")
CONFLICTING_ROWS = fatal("repeated ID, with different labels; keep one of the rows")
MISALIGNED = fatal("a row has more cells than the header; quote the field that holds a delimiter")


SPACES = Cause("spaces around CUIs")
PYTHON_LIST = Cause("concepts are written as Python lists")
OTHER_SEPARATOR = Cause("CUIs are not joined by ';'")
LOWER_CASE = Cause("lower-case CUIs")
EMPTY_CUI = Cause("an empty CUI, from a stray ';'")
REPEATED_CUI = Cause("repeated CUI in one row")
NOT_CUIS = fatal("not CUIs: each concept must be 'C' and digits, as in C0040405")
ODD_CUI = doubt("a CUI has seven digits, and these do not")

LINE_BREAK = Cause("line break in a caption")
EMPTY_CAPTION = Cause("empty caption", Severity.CRASH, repairable=False)
PADDED_CAPTION = Cause("spaces around a caption", Severity.DOUBT)
PLACEHOLDER = doubt("placeholder text instead of a caption")

_LABEL_FAULTS = (NOT_CUIS, NO_LABELS, AMBIGUOUS_COLUMNS, SCORE_COLUMN, UNNAMED_COLUMN)
_CLEAN_CONCEPTS = re.compile(r"C[0-9]{7}(;C[0-9]{7})*")
_CUI = re.compile(r"C[0-9]+")
_LIKE_CONCEPTS = re.compile(r"\W*[Cc][0-9]{3,}\b|[0-9]+(;[0-9]+)+$")
_COLLECTION = re.compile(r"\[.*\]|\(.*\)|\{.*\}|set\(\)", re.DOTALL)
_PLACEHOLDERS = {"nan", "none", "null", "na", "n/a", "#n/a", "#name?", "<na>"}


@dataclass(frozen=True, kw_only=True)
class Table:
    path: Path
    task: Task
    shape: Shape
    zip_member: str | None
    findings: Findings
    labels: dict[str, Label] = field(default_factory=dict)
    """By ID, in the file's order."""
    lines: dict[str, int] = field(default_factory=dict)
    repeats: dict[str, list[Label]] = field(default_factory=dict)
    """For a repeated ID, the labels of its later rows."""


def read_table(
    path: Path,
    task: Task | None = None,
    *,
    encoding: str | None = None,
    column: str | None = None,
    known: KnownIds = tuple,
) -> Table:
    """Read a table of IDs and labels. Without `task`, the header or else the cells tell it."""
    findings = Findings()
    source = read_lines(path, findings, encoding)
    lines, zip_member = source.lines, source.zip_member
    shape = find_shape(source, findings, known)
    sample = first_records(lines, shape)
    if shape.header or (shape.id_column and sample):
        shape = choose_column(shape, list(sample.values()), task, column, findings)
    elif column and any(len(cells) > 2 for cells in sample.values()):
        findings.add(NO_SUCH_COLUMN, 1, "it has no header")
    elif column:
        findings.add(ONLY_COLUMN)
    rows = list(_rows(lines, shape, findings))
    if shape.width > 2 and findings.count(INNER_QUOTES):
        findings.add(QUOTES_AMONG_COLUMNS)
    if not rows and not findings.fatal:
        findings.add(EMPTY_FILE)
    elif rows and len(shape.header or ()) < 2 and findings.count(NO_DELIMITER) == len(rows):
        findings.add(NO_LABELS)
    found = shape.task or task or guess_task([cell for _, _, cell in rows])
    if found == "captions" and not shape.header and _ends_in_numbers(rows, shape.delimiter):
        findings.add(SCORE_COLUMN)
    elif _has_unnamed_column(sample.values(), found, shape):
        findings.add(UNNAMED_COLUMN)
    if task and found != task:
        findings.add(fatal(f"the table holds {found}, where {task} are needed"))

    table = Table(path=path, task=found, shape=shape, zip_member=zip_member, findings=findings)
    parse = parse_caption if TASKS[found].label_is_text else parse_concepts
    for line, image_id, cell in rows:
        label = parse(cell, line, findings)
        if image_id in table.labels:
            cause = REPEATED_ROW if _same_label(label, table.labels[image_id]) else CONFLICTING_ROWS
            findings.add(cause, line, f"{image_id}, first on line {table.lines[image_id]}")
            table.repeats.setdefault(image_id, []).append(label)
        else:
            table.labels[image_id] = label
            table.lines[image_id] = line
    return table


def gold_faults(table: Table, *, ids_only: bool = False) -> list[str]:
    """Return what keeps a table from serving as gold labels or as a list of IDs."""
    return [
        f"{table.path}: {finding}"
        for finding in table.findings
        if (finding.fatal or finding.cause == REPEATED_ROW)
        and finding.cause != RIVAL_COLUMNS
        and not (ids_only and finding.cause in _LABEL_FAULTS)
    ]


def gold_doubts(table: Table) -> list[str]:
    """Return a warning for each guess that was needed to read a table of gold labels."""
    doubts = [f"{table.path}: {finding}" for finding in table.findings if finding.cause.inferred]
    for finding in table.findings:
        if finding.cause == RIVAL_COLUMNS:
            columns = finding.places[0].detail
            doubts.append(f"{table.path}: of the columns {columns}, the first is taken as gold.")
    return doubts


def usable_as_gold(table: Table, reporter: Reporter) -> Table:
    if faults := gold_faults(table):
        raise ClefkitError(f"The gold labels cannot be used:{bullets(faults)}")
    for warning in gold_doubts(table):
        reporter.warn(warning)
    return table


def list_doubts(table: Table) -> list[str]:
    """Return a warning if a line that could be an ID was read as the header of a list."""
    return [f"{table.path}: {found}" for found in table.findings if found.cause == GUESSED_HEADER]


def usable_as_ids(table: Table, reporter: Reporter) -> Table:
    if faults := gold_faults(table, ids_only=True):
        raise ClefkitError(f"The list of IDs cannot be used:{bullets(faults)}")
    for warning in list_doubts(table):
        reporter.warn(warning)
    return table


def _ends_in_numbers(rows: Sequence[tuple[int, str, str]], delimiter: str) -> bool:
    ending = re.compile(re.escape(delimiter) + r" ?-?[0-9]{1,9}(\.[0-9]+)?$")
    return len(rows) > 1 and all(ending.search(cell) for _, _, cell in rows)


def _has_unnamed_column(rows: Iterable[list[str]], task: Task, shape: Shape) -> bool:
    """Tell an extra column from labels that contain the delimiter."""
    from_label = (cells[shape.width - 1 :] for cells in rows)
    filled = [cells for cells in from_label if "".join(cells).strip()]
    if len(set(map(len, filled))) != 1 or not any("".join(cells[1:]).strip() for cells in filled):
        return False
    if len({cells[0] for cells in filled}) == 1:
        return False  # Every row has the same label, as in a baseline's predictions.
    if task == "concepts":
        return shape.delimiter != ";" and any(";" in cell for cells in filled for cell in cells)
    # In a sentence, a space follows a comma.
    return not any(cell.startswith(" ") for cells in filled for cell in cells[1:])


def _same_label(label: Label, other: Label) -> bool:
    return label == other if isinstance(label, str) else set(label) == set(other)


def _rows(lines: Sequence[str], shape: Shape, findings: Findings) -> Iterator[tuple[int, str, str]]:
    records = read_records(lines, shape.first_row, shape.delimiter, shape.quoting, findings)
    for line, cells in records:
        if line == shape.header_line:
            if line > shape.first_row + 1:
                findings.add(REPEATED_HEADER, line)
        elif not "".join(cells).strip():
            findings.add(EMPTY_ROWS if len(cells) > 1 else BLANK_LINES, line)
        elif tuple(cells) == shape.headings or (
            "id" in "".join(cells[:3])[:12].lower() and is_header(cells)
        ):
            findings.add(REPEATED_HEADER, line)
        elif image_id := image_id_in(cells, shape, line, findings):
            yield line, image_id, _label_cell(cells, shape, line, findings)


def image_id_in(cells: list[str], shape: Shape, line: int, findings: Findings) -> str:
    cell = cells[shape.id_column] if shape.id_column < len(cells) else ""
    if cell.isascii() and cell.isidentifier():  # As nearly all are, and none of these has a fault.
        return cell
    name = cell.strip().strip("\ufeff\u200b")
    if not name:
        findings.add(NO_ID, line)
    elif name != cell:
        findings.add(PADDED_ID, line)
    if '"' in name or (len(name) > 1 and name[0] == name[-1] == "'"):
        findings.add(QUOTE_IN_ID, line, name)
    if base := name.replace("\\", "/").rpartition("/")[2]:
        if base != name:
            findings.add(FOLDER_IN_ID, line, name)
        name = base
    image_id = without_ending(name)
    if image_id != name:
        findings.add(FILE_ENDING, line, name)
    return image_id


def _label_cell(cells: list[str], shape: Shape, line: int, findings: Findings) -> str:
    if len(cells) <= shape.value_column:
        findings.add(NO_DELIMITER, line)
        return ""
    extra = cells[shape.width :]
    if not "".join(extra).strip():
        if extra and len(cells) > len(shape.header or ()):
            findings.add(EXTRA_COLUMNS, line)
        return cells[shape.value_column]
    if shape.value_column < shape.width - 1:
        findings.add(MISALIGNED, line)
        return ""
    findings.add(Cause(f"unquoted {DELIMITERS[shape.delimiter]} inside a field"), line)
    pieces = cells[shape.value_column :]
    while len(shape.header or ()) > shape.width and not pieces[-1]:
        pieces.pop()
    return shape.delimiter.join(pieces)


def guess_task(cells: Sequence[str]) -> Task:
    filled = [cell for cell in cells if cell.strip() not in ("", "[]", "set()")]
    with_cuis = sum(_LIKE_CONCEPTS.match(cell) is not None for cell in filled)
    return "concepts" if 2 * with_cuis >= len(filled) else "captions"


def parse_concepts(cell: str, line: int, findings: Findings) -> Concepts:
    clean = _CLEAN_CONCEPTS.fullmatch(cell)
    cuis = cell.split(";") if clean else _parse_messy_concepts(cell, line, findings)
    unique = tuple(dict.fromkeys(cuis))
    if len(unique) < len(cuis):
        findings.add(REPEATED_CUI, line)
    return unique


def _parse_messy_concepts(cell: str, line: int, findings: Findings) -> list[str]:
    text = cell.strip()
    if text != cell:
        findings.add(SPACES, line)
    if _COLLECTION.fullmatch(text):
        findings.add(PYTHON_LIST, line)
        parts = re.findall(r"[^\s,;'\"\[\](){}]+", text.removeprefix("set()"))
    else:
        # A space before an opening quote hides the quotes from a CSV reader.
        pieces = [piece.strip() for piece in text.strip('"').split(";")] if text else []
        parts = [part for piece in pieces for part in re.split(r"[\s,|]+", piece) if part]
        if "" in pieces:
            findings.add(EMPTY_CUI, line)
        if parts != [piece for piece in pieces if piece] or '"' in cell[:1] + cell[-1:]:
            findings.add(OTHER_SEPARATOR, line)
        elif len(";".join(pieces)) != len(text.strip('"')):
            findings.add(SPACES, line)

    cuis = [part.upper() for part in parts]
    if invalid := [part for part in parts if not _CUI.fullmatch(part.upper())]:
        findings.add(NOT_CUIS, line, ";".join(invalid))
        return []
    if cuis != parts:
        findings.add(LOWER_CASE, line)
    if odd := [cui for cui in cuis if not _CLEAN_CONCEPTS.fullmatch(cui)]:
        findings.add(ODD_CUI, line, ";".join(odd))
    return cuis


def parse_caption(cell: str, line: int, findings: Findings) -> str:
    # The official scorer tells a blank caption from an empty one.
    caption = cell.strip() or cell
    if caption != cell:
        findings.add(PADDED_CAPTION, line)
    if cell.splitlines() not in ([], [cell]):
        findings.add(LINE_BREAK, line)
        caption = " ".join(caption.split())
    if not caption.strip():
        findings.add(EMPTY_CAPTION, line)
    elif caption.lower() in _PLACEHOLDERS:
        findings.add(PLACEHOLDER, line, caption)
    return caption
