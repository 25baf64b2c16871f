"""Decodes a file to text and splits it into records. It may be zipped, in any common encoding."""

import csv
import io
import lzma
import re
import struct
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from math import inf
from pathlib import Path, PurePosixPath
from typing import Literal, NamedTuple

from charset_normalizer import CharsetMatch, from_bytes
from charset_normalizer.utils import iana_name

from clefkit.data.ids import id_pattern
from clefkit.data.tables.findings import Cause, Findings, fatal
from clefkit.data.tables.json_lines import JSON_LINES_ENDINGS, as_csv
from clefkit.errors import ClefkitError, UsageError

MAX_BYTES = 128 * 2**20
MAX_ZIP_ENTRIES = 100
ZIP_ERRORS = (
    *(zipfile.BadZipFile, zlib.error, lzma.LZMAError, struct.error),
    *(EOFError, OverflowError, RuntimeError, ValueError),
)
"""What `zipfile` raises for a damaged or encrypted zip. For bzip2 it raises a bare `OSError`."""

TOO_LARGE = fatal(f"larger than the limit of {MAX_BYTES // 2**20} MB")
BYTE_ORDER_MARK = Cause("starts with a byte order mark (BOM)")
EXTRA_IN_ZIP = Cause("extra file in the zip")
UNKNOWN_ENCODING = fatal(
    "the encoding is mixed or unknown; save the file as UTF-8, or name it with --encoding"
)
IS_JSON = fatal("this is JSON; save it as CSV with a column of IDs, or as JSON Lines named .jsonl")
GUESSED_ENCODING = Cause(
    "not UTF-8, so read as Windows-1252; if these words are wrong, pass --encoding", inferred=True
)

_GUESSED = "cp1252"
_UTF_16_NO_BOM = ("utf_16_le", "utf_16_be")
_JSON = re.compile(r"""\s*[\[{][\s\[{]*["'\]}]""")
_OTHER_FORMATS = {
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x1f\x8b": "a gzip file",
    b"PAR1": "a Parquet file",
    b"%PDF": "a PDF",
}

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


class Lines(NamedTuple):
    lines: list[str]
    zip_member: str | None
    keys: list[str]
    """The column names of JSON Lines, which has no line for them. Empty for any other file."""


def read_lines(
    path: Path,
    findings: Findings,
    encoding: str | None,
    *,
    any_size: bool = False,
    limit: int | None = None,
) -> Lines:
    """Return a table's lines, or only the first `limit`. JSON Lines is returned as CSV."""
    text, member = _read_text(path, findings, encoding, any_size)
    keys: list[str] = []
    lines = _split_lines(text, findings)[:limit]
    if (member or path.name).lower().endswith(JSON_LINES_ENDINGS):
        keys, lines = as_csv(lines, findings)
    elif _JSON.match(text):
        findings.add(IS_JSON)
        lines = []
    return Lines(lines, member, keys)


def _read_text(
    path: Path, findings: Findings, encoding: str | None, any_size: bool
) -> tuple[str, str | None]:
    """Return the text and, for a zip, its member's name. UTF-8, 16 and 32 override `encoding`.

    `any_size` lifts the limit on size, except for what a zip unpacks to.
    """
    try:
        limit = max(MAX_BYTES, path.stat().st_size) if any_size else MAX_BYTES
        with path.open("rb") as file:
            raw = file.read(limit + 1)
    except OSError as error:
        raise ClefkitError(f"{path} cannot be read: {error.strerror}.") from error
    member = None
    if raw.startswith((b"PK\x03\x04", b"PK\x05\x06")) and len(raw) <= limit:
        member, raw = _unzip(raw, findings)
        limit = MAX_BYTES
    if len(raw) > limit:
        findings.add(TOO_LARGE)
        return "", member
    return _decode(raw, findings, encoding), member


def _unzip(raw: bytes, findings: Findings) -> tuple[str | None, bytes]:
    try:
        with zipfile.ZipFile(io.BytesIO(raw)) as archive:
            member = _choose_member(archive.namelist(), findings)
            if member is None:
                return None, b""
            with archive.open(member) as file:
                return member, file.read(MAX_BYTES + 1)
    except (*ZIP_ERRORS, OSError) as error:
        findings.add(fatal("the zip is damaged or encrypted; make it again"), detail=str(error))
        return None, b""


def _choose_member(names: list[str], findings: Findings) -> str | None:
    if "[Content_Types].xml" in names or "mimetype" in names:
        findings.add(fatal("this is a spreadsheet workbook; save it as CSV"))
        return None
    if len(names) > MAX_ZIP_ENTRIES:
        findings.add(fatal(f"the zip holds more than the limit of {MAX_ZIP_ENTRIES} files"))
        return None
    files = [name for name in names if name[-1:] != "/" and PurePosixPath(name).name[:1] != "."]
    tables = [name for name in files if name.lower().endswith((".csv", ".tsv"))] or files
    if len(tables) != 1:
        findings.add(fatal("the zip must hold exactly one table"), detail=", ".join(tables))
        return None
    for name in names:
        if name != tables[0]:
            findings.add(EXTRA_IN_ZIP, detail=name)
    return tables[0]


def _decode(raw: bytes, findings: Findings, stated: str | None) -> str:
    for magic, description in _OTHER_FORMATS.items():
        if raw.startswith(magic):
            findings.add(fatal(f"this is {description}; save it as CSV"))
            return ""
    order = ["utf_8", "utf_32", "utf_16", checked_encoding(stated) or _GUESSED, *_UTF_16_NO_BOM]
    decodings = from_bytes(raw, cp_isolation=order, threshold=inf, preemptive_behaviour=False)
    # The library would pick the least odd text, and for some UTF-8 captions that is cp1252.
    match = min(
        filter(_is_possible, decodings),
        key=lambda decoding: ("\0" in str(decoding), order.index(decoding.encoding)),
        default=None,
    )
    if match is None:
        findings.add(fatal(f"it is not in {stated}") if stated else UNKNOWN_ENCODING)
        return ""
    text = str(match)
    if "\0" in text:
        findings.add(fatal("this is not a text file: it holds zero bytes"))
        return ""
    if match.encoding == _GUESSED and not stated:
        _show_guessed_words(text, findings)
    elif match.encoding != "utf_8":
        findings.add(Cause(f"encoded as {match.encoding.upper().replace('_', '-')}, not UTF-8"))
    elif match.bom:
        findings.add(BYTE_ORDER_MARK, 1)
    return text.lstrip("\ufeff")


def checked_encoding(name: str | None) -> str | None:
    try:
        return iana_name(re.sub(r"(?i)[-_]sig$", "", name)) if name else None
    except ValueError:
        raise UsageError(
            f"There is no encoding '{name}'. Give one such as cp1253, latin-1 or shift-jis."
        ) from None


def _is_possible(decoding: CharsetMatch) -> bool:
    """Rule out UTF-16, which fits nearly any bytes, unless the text starts in ASCII."""
    return decoding.encoding not in _UTF_16_NO_BOM or str(decoding)[:2].isascii()


def _show_guessed_words(text: str, findings: Findings) -> None:
    from ftfy import fix_encoding  # Slow to import, and few files need it.

    seen = set()
    for line, content in enumerate(text.split("\n"), start=1):
        for word in () if content.isascii() else re.split(r'[ \t\r,;|"]', content):
            if not word.isascii() and word not in seen:
                seen.add(word)
                is_utf8 = fix_encoding(word) != word
                findings.add(UNKNOWN_ENCODING if is_utf8 else GUESSED_ENCODING, line, word)


def _split_lines(text: str, findings: Findings) -> list[str]:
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
