"""Splits lines into cells, and reports the quoting faults of hand-made files."""

import csv
from collections.abc import Iterator, Sequence
from typing import Literal

from clefkit.data.ids import id_pattern
from clefkit.data.tables.findings import Cause, Findings, fatal

MAX_FIELD = 100_000
MAX_LINES = 2_000_000

TOO_LONG = fatal(f"a row is longer than the limit of {MAX_FIELD:,} characters")
TOO_LONG_OR_OPEN = fatal(f"{TOO_LONG.message}, or a quote is never closed")
TOO_MANY_LINES = fatal(f"more than the limit of {MAX_LINES:,} lines")
INNER_QUOTES = Cause("inner quotes are not doubled")
SPACE_BEFORE_QUOTE = Cause("a space between the delimiter and a quote")
CUT_OFF = fatal("the file ends inside a quote; it was cut off, or the quote is never closed")
UNCLOSED_QUOTE = fatal("a quote is never closed")

Quoting = Literal["csv", "within-line", "none"]
"""`within-line` is for tables that may have no quoting: a quote left open is just a character."""


def split_lines(text: str, findings: Findings) -> list[str]:
    """Split at the line ends that CSV knows. `str.splitlines` would also cut at U+2028."""
    lines = text.replace("\r\n", "\n").replace("\r", "\n").split("\n", MAX_LINES + 1)
    if not lines[-1]:
        lines.pop()
    if len(lines) > MAX_LINES:
        findings.add(TOO_MANY_LINES)
        return []
    return lines


def split_cells(line: str, delimiter: str) -> list[str]:
    """Split one line leniently and with no findings, to inspect it."""
    return next(csv.reader([line[:MAX_FIELD]], delimiter=delimiter, skipinitialspace=True), [])


def read_records(
    lines: Sequence[str], start: int, delimiter: str, quoting: Quoting, findings: Findings
) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and cells of each record from `lines[start]` on."""
    index = start
    while index < len(lines):
        line, number, used = lines[index], index + 1, 1
        if len(line) > MAX_FIELD:
            findings.add(TOO_LONG, number)
        elif quoting == "none" or '"' not in line:
            yield number, line.split(delimiter)
        else:
            cells, used = _quoted_record(lines, index, delimiter, quoting, findings)
            if cells is not None:
                yield number, cells
        index += used


def _quoted_record(
    lines: Sequence[str], index: int, delimiter: str, quoting: Quoting, findings: Findings
) -> tuple[list[str] | None, int]:
    """Return the cells of the record that starts at `index`, and how many lines it takes."""
    line, number = lines[index], index + 1
    first, _, rest = line.partition(delimiter)
    if len(first) > 1 and first[0] == first[-1] == '"':
        first = first[1:-1]
    spaced = quoting == "csv" and rest.lstrip(" ")[:1] == rest[-1:] == '"' != rest[:1]
    if spaced:
        findings.add(SPACE_BEFORE_QUOTE, number)
    end = index + 1 if quoting == "within-line" else len(lines)
    source = _until_next_row(lines, index, end, delimiter)
    reader = csv.reader(source, delimiter=delimiter, strict=True, skipinitialspace=spaced)
    try:
        cells = next(reader)
        if sum(map(len, lines[index : index + reader.line_num])) + reader.line_num > MAX_FIELD + 1:
            findings.add(TOO_LONG, number)
        return cells, reader.line_num
    except csv.Error as error:
        if "field limit" in str(error):
            findings.add(TOO_LONG_OR_OPEN, number)
            return None, reader.line_num
        left_open = "end of data" in str(error)
        if left_open and quoting == "within-line":
            return [first, rest], 1
        if left_open or reader.line_num > 1:
            at_the_end = left_open and index + reader.line_num == len(lines)
            findings.add(CUT_OFF if at_the_end else UNCLOSED_QUOTE, number)
            return None, reader.line_num
    rest = rest.strip()
    if len(rest) > 1 and rest[0] == rest[-1] == '"':
        rest = rest[1:-1].replace('""', '"')
    findings.add(INNER_QUOTES, number)
    return [first, rest], 1


def _until_next_row(lines: Sequence[str], index: int, end: int, delimiter: str) -> Iterator[str]:
    """Yield a record's lines. An open quote must not swallow the rows after it."""

    def pattern_of(line: str) -> str:
        return id_pattern(line.partition(delimiter)[0].strip('"'))

    yield lines[index] + "\n"
    own = pattern_of(lines[index])
    for at in range(index + 1, end):
        if delimiter in lines[at] and pattern_of(lines[at]) == own:
            return
        yield lines[at] + "\n"
