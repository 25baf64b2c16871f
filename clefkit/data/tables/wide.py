"""Reads tables with several values for an image: a score for each CUI, or candidate captions."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

from clefkit.api import Label, Reporter, Task
from clefkit.data.ids import first_few
from clefkit.data.tables.findings import Findings, bullets
from clefkit.data.tables.headings import (
    GOLD_WORD,
    ID_NAMES,
    INDEX_NAMES,
    LABEL_WORD,
    SCORE_WORD,
    TASK_OF_NAME,
    filled_cells,
    has_word,
    mostly,
    plain_heading,
)
from clefkit.data.tables.id_column import KnownIds, Records, columns_naming
from clefkit.data.tables.reader import (
    CONFLICTING_ROWS,
    MISALIGNED,
    QUOTES_AMONG_COLUMNS,
    Table,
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
    LINES_SEARCHED,
    NO_ID_COLUMN,
    RIVAL_COLUMNS,
    Shape,
    find_shape,
    first_records,
    label_columns,
    sample_rows,
)
from clefkit.data.tables.text import INNER_QUOTES, read_lines, read_records, split_cells
from clefkit.errors import ClefkitError
from clefkit.tasks import TASKS

_NUMBER = re.compile(r"\s*[-+]?[0-9.,]*[0-9]([eE][-+]?[0-9]+)?\s*")


@dataclass(frozen=True)
class WideTable:
    path: Path
    lines: Sequence[str]
    shape: Shape
    columns: Sequence[int]
    """The columns of the values."""
    findings: Findings

    def rows(self, reporter: Reporter) -> Iterator[tuple[int, str, list[str]]]:
        """Yield each row's line, ID and values. Faults are raised after the last row."""
        if self.findings.count(NO_ID_COLUMN):
            raise ClefkitError(f"{self.path} cannot be used: {NO_ID_COLUMN.message}.")
        findings, shape, width = self.findings, self.shape, len(self.shape.headings)
        used = {shape.id_column, *self.columns}
        if unused := [
            f"'{heading.strip()}'"
            for at, heading in enumerate(shape.headings)
            if at not in used and plain_heading(heading) not in INDEX_NAMES
        ]:
            reporter.warn(f"{self.path}: these columns are not used: {first_few(unused)}.")
        header = self.lines[shape.header_line - 1] if shape.header_line else None
        records = read_records(self.lines, shape.first_row, shape.delimiter, "csv", findings)
        for line, cells in records:
            if not "".join(cells).strip() or self.lines[line - 1] == header:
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


def open_scores(path: Path, encoding: str | None, known: KnownIds = tuple) -> WideTable | None:
    """Return the table, or None if it has no header with a column for each CUI."""
    findings = Findings()
    lines = read_lines(path, findings, encoding, any_size=True).lines
    filled = [
        (at, line) for at, line in enumerate(lines[:LINES_SEARCHED]) if re.search(r"\w", line)
    ]
    for (at, line), (_, below) in pairwise([*filled, (0, "")]):
        for delimiter in DELIMITERS:
            header = tuple(split_cells(line, delimiter))
            if len(header) > 1 and (columns := _cui_columns(header, split_cells(below, delimiter))):
                for above in range(at):
                    findings.add(ABOVE_HEADER, above + 1)
                shape = Shape(
                    delimiter=delimiter, headings=header, first_row=at, header_line=at + 1
                )
                choices = _id_columns(lines, shape, columns, known)
                if len(choices) != 1:
                    findings.add(NO_ID_COLUMN)
                shape = replace(shape, id_column=min(choices, default=0))
                return WideTable(path, lines, shape, columns, findings)
    return None


def _id_columns(
    lines: Sequence[str], shape: Shape, values: Sequence[int], known: KnownIds
) -> list[int]:
    """Return the columns beside the scores that could hold the IDs."""
    others = sorted(set(range(len(shape.headings))).difference(values))
    if len(others) > 1 and (ids := known()):
        others = columns_naming(ids, sample_rows(lines, shape), others) or others
    names = {at: plain_heading(shape.headings[at]) for at in others}
    named = [at for at, name in names.items() if name not in INDEX_NAMES]
    return (
        [at for at in named if names[at] == "id"]
        or [at for at in named if names[at] in ID_NAMES][:1]
        or named
        # pandas leaves the heading of its index empty, and that index may be the IDs.
        or [at for at in names if at < min(values)][-1:]
    )


def cui_in(heading: str) -> str | None:
    """Return the CUI in a heading such as `C0040405` or `prob_C0040405`."""
    name = heading.strip().upper()
    found = re.findall(r"^C[0-9]+$|(?<![A-Z0-9])C[0-9]{7}(?![0-9])", name)
    return found[0] if len(found) == 1 else None


def _cui_columns(header: Sequence[str], below: Sequence[str]) -> list[int]:
    """Return the columns that are headed by a CUI, if this is a table of scores."""
    names = set(map(plain_heading, header))
    if not names.isdisjoint(TASK_OF_NAME):
        return []
    columns = [at for at, heading in enumerate(header) if cui_in(heading)]
    # A row of labels has CUIs too, but neither a heading beside them nor numbers under them.
    under = [below[at] for at in columns if at < len(below)]
    numbers = any(map(_NUMBER.fullmatch, under)) and not any(map(cui_in, below))
    return columns if numbers or not names.isdisjoint(ID_NAMES) else []


def _candidate_columns(shape: Shape, rows: Records) -> list[int]:
    """Return the columns whose headings differ only in a number, in the order of that number."""
    header = shape.headings
    others = [
        at
        for at, heading in enumerate(header)
        if at != shape.id_column
        and plain_heading(heading) not in INDEX_NAMES
        and not mostly(map(_NUMBER.fullmatch, filled_cells(rows, at)))
    ]
    groups: dict[str, list[int]] = {}
    for at in others:
        # The gold caption must never become a candidate.
        if not has_word(header[at], GOLD_WORD) and not has_word(header[at], SCORE_WORD):
            groups.setdefault(re.sub(r"[0-9.]", "", plain_heading(header[at])), []).append(at)
    numbered = [group for group in groups.values() if len(group) > 1]
    texts = label_columns(header, rows, others, "captions")
    found = [group for group in numbered if has_word(header[group[0]], LABEL_WORD)] or [
        group for group in numbered if set(group) >= set(texts)
    ]

    def number(at: int) -> list[int]:
        return [int(digits) for digits in re.findall(r"[0-9]{1,9}", header[at])]

    return sorted(found[0], key=number) if len(found) == 1 else []


def _open_candidates(path: Path, encoding: str | None, known: KnownIds) -> WideTable | None:
    findings = Findings()
    source = read_lines(path, findings, encoding, any_size=True)
    shape = find_shape(source, findings, known)
    columns = _candidate_columns(shape, list(first_records(source.lines, shape).values()))
    return WideTable(path, source.lines, shape, columns, findings) if columns else None


def read_candidates(
    path: Path, task: Task, encoding: str | None, reporter: Reporter, known: KnownIds = tuple
) -> dict[str, list[Label]]:
    """Return each image's labels, best first: its rows from the top, and its numbered columns."""
    is_text = TASKS[task].label_is_text
    found: dict[str, list[Label]] = {}
    if is_text and (table := _open_candidates(path, encoding, known)):
        for line, key, cells in table.rows(reporter):
            found.setdefault(key, []).extend(parse_caption(c, line, table.findings) for c in cells)
    else:
        found = _one_column(read_table(path, task, encoding=encoding, known=known), task, reporter)
    if not is_text:
        return {key: row[:1] for key, row in found.items()}
    return {
        key: [label for label in row if str(label).strip()] or row[:1] for key, row in found.items()
    }


def _one_column(table: Table, task: Task, reporter: Reporter) -> dict[str, list[Label]]:
    path, is_text = table.path, TASKS[task].label_is_text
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
