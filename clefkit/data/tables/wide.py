"""Reads tables with several values for an image: a score for each CUI, or candidate captions."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from clefkit.api import Label, Reporter, Task
from clefkit.data.ids import first_few
from clefkit.data.tables.findings import Findings, bullets, fatal
from clefkit.data.tables.reader import (
    CONFLICTING_ROWS,
    MISALIGNED,
    QUOTES_AMONG_COLUMNS,
    gold_doubts,
    image_id_in,
    parse_caption,
    read_table,
)
from clefkit.data.tables.shape import (
    ABOVE_HEADER,
    AMBIGUOUS_COLUMNS,
    DELIMITERS,
    EXTRA_COLUMNS,
    ID_NAMES,
    INDEX_NAMES,
    LINES_SEARCHED,
    RIVAL_COLUMNS,
    TASK_OF_NAME,
    Shape,
    plain_heading,
)
from clefkit.data.tables.text import INNER_QUOTES, read_records, read_text, split_cells, split_lines
from clefkit.errors import ClefkitError
from clefkit.tasks import TASKS

NO_ID_COLUMN = fatal("the column of image IDs cannot be told; give it the heading ID")

_NUMBER = re.compile(r"\s*[-+]?[0-9.,]*[0-9]([eE][-+]?[0-9]+)?\s*")
# Never a word for the gold caption, which would then be a candidate.
_CANDIDATE = re.compile(
    r"((?:generated|predicted|pred)?(?:caption|candidate|beam|sample)|pred|prediction|hyp"
    r"|hypothesis|generated|output)\.?([0-9]{0,9})"
)

ValueColumns = Callable[[Sequence[str], Sequence[str]], list[int]]
"""Given a line's cells and the next line's, returns the value columns if the first is a header."""


@dataclass(frozen=True)
class WideTable:
    path: Path
    lines: Sequence[str]
    delimiter: str
    header_at: int
    header: Sequence[str]
    columns: Sequence[int]
    findings: Findings

    def rows(self, reporter: Reporter) -> Iterator[tuple[int, str, list[str]]]:
        """Yield each row's line, ID and values. Faults are raised after the last row."""
        findings, width = self.findings, len(self.header)
        shape = Shape(delimiter=self.delimiter, id_column=self._id_column(reporter))
        for line in range(1, self.header_at + 1):
            findings.add(ABOVE_HEADER, line)
        records = read_records(self.lines, self.header_at + 1, self.delimiter, "csv", findings)
        for line, cells in records:
            if not "".join(cells).strip() or self.lines[line - 1] == self.lines[self.header_at]:
                continue
            if findings.count(INNER_QUOTES):
                findings.add(QUOTES_AMONG_COLUMNS, line)
                break
            if "".join(cells[width:]).strip():
                findings.add(MISALIGNED, line)
            elif image_id := image_id_in(cells, shape, line, findings):
                cells += [""] * (width - len(cells))
                yield line, image_id, [cells[at] for at in self.columns]
        findings.require_usable(self.path, reporter)

    def _id_column(self, reporter: Reporter) -> int:
        values = set(self.columns)
        names = {at: plain_heading(cell) for at, cell in enumerate(self.header) if at not in values}
        named = [at for at, name in names.items() if name not in INDEX_NAMES]
        choices = (
            [at for at in named if names[at] == "id"]
            or [at for at in named if names[at] in ID_NAMES][:1]
            or named
            # pandas leaves the heading of its index empty, and that index may be the IDs.
            or [at for at in names if at < min(values)][-1:]
        )
        if len(choices) != 1:
            raise ClefkitError(f"{self.path} cannot be used: {NO_ID_COLUMN.message}.")
        if unused := [f"'{self.header[at].strip()}'" for at in named if at != choices[0]]:
            reporter.warn(f"{self.path}: these columns are not used: {first_few(unused)}.")
        return choices[0]


def open_wide(path: Path, encoding: str | None, columns_of: ValueColumns) -> WideTable | None:
    """Return the table, or None if it has no header with such columns."""
    findings = Findings()
    lines = split_lines(read_text(path, findings, encoding, any_size=True)[0], findings)
    filled = [
        (at, line) for at, line in enumerate(lines[:LINES_SEARCHED]) if re.search(r"\w", line)
    ]
    for (at, line), (_, below) in pairwise([*filled, (0, "")]):
        for delimiter in DELIMITERS:
            header = split_cells(line, delimiter)
            if len(header) > 1 and (columns := columns_of(header, split_cells(below, delimiter))):
                return WideTable(path, lines, delimiter, at, header, columns, findings)
    return None


def cui_in(heading: str) -> str | None:
    """Return the CUI in a heading such as `C0040405` or `prob_C0040405`."""
    name = heading.strip().upper()
    found = re.findall(r"^C[0-9]+$|(?<![A-Z0-9])C[0-9]{7}(?![0-9])", name)
    return found[0] if len(found) == 1 else None


def cui_columns(header: Sequence[str], below: Sequence[str]) -> list[int]:
    """Return the columns that are headed by a CUI, if this is a table of scores."""
    names = set(map(plain_heading, header))
    if not names.isdisjoint(TASK_OF_NAME):
        return []
    columns = [at for at, heading in enumerate(header) if cui_in(heading)]
    # A row of labels has CUIs too, but neither a heading beside them nor numbers under them.
    under = [below[at] for at in columns if at < len(below)]
    numbers = any(map(_NUMBER.fullmatch, under)) and not any(map(cui_in, below))
    return columns if numbers or not names.isdisjoint(ID_NAMES) else []


def candidate_columns(header: Sequence[str], below: Sequence[str]) -> list[int]:
    """Return the columns whose headings differ only in a number, in the order of that number."""
    groups: dict[str, list[tuple[int, int]]] = {}
    for at, heading in enumerate(header):
        if match := _CANDIDATE.fullmatch(plain_heading(heading)):
            groups.setdefault(match[1], []).append((int(match[2] or 0), at))
    numbered = [group for group in groups.values() if len(group) > 1]
    return [at for _, at in sorted(numbered[0])] if len(numbered) == 1 else []


def read_candidates(
    path: Path, task: Task, encoding: str | None, reporter: Reporter
) -> dict[str, list[Label]]:
    """Return each image's labels, best first: its rows from the top, and its numbered columns."""
    if not TASKS[task].label_is_text:
        return {key: row[:1] for key, row in _one_column(path, task, encoding, reporter).items()}
    found: dict[str, list[Label]] = {}
    if table := open_wide(path, encoding, candidate_columns):
        for line, key, cells in table.rows(reporter):
            found.setdefault(key, []).extend(parse_caption(c, line, table.findings) for c in cells)
    else:
        found = _one_column(path, task, encoding, reporter)
    return {
        key: [label for label in row if str(label).strip()] or row[:1] for key, row in found.items()
    }


def _one_column(
    path: Path, task: Task, encoding: str | None, reporter: Reporter
) -> dict[str, list[Label]]:
    table, is_text = read_table(path, task, encoding=encoding), TASKS[task].label_is_text
    allowed = [CONFLICTING_ROWS] if is_text else []
    if faults := [finding for finding in table.findings.fatal if finding.cause not in allowed]:
        advice = ""
        if is_text and any(fault.cause in (AMBIGUOUS_COLUMNS, RIVAL_COLUMNS) for fault in faults):
            advice = "\nIf they are all candidates, name them caption_1, caption_2 and so on."
        raise ClefkitError(f"{path} cannot be a member:{bullets(faults)}{advice}")
    for doubt in gold_doubts(table):
        reporter.warn(doubt)
    for finding in table.findings:
        if finding.cause == EXTRA_COLUMNS and finding.places[0].detail:
            reporter.warn(
                f"{path}: a member gives only its labels, so these columns are not used: "
                f"{finding.places[0].detail}."
            )
    return {key: [label, *table.repeats.get(key, ())] for key, label in table.labels.items()}
