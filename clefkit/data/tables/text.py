"""Decodes a file to text. It may be zipped, and in any common encoding."""

import io
import lzma
import re
import struct
import zipfile
import zlib
from math import inf
from pathlib import Path, PurePosixPath

from charset_normalizer import CharsetMatch, from_bytes
from charset_normalizer.utils import iana_name

from clefkit.data.tables.findings import Cause, Findings, fatal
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


def read_text(
    path: Path, findings: Findings, encoding: str | None, *, any_size: bool = False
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
    files = [n for n in names if not n.endswith("/") and PurePosixPath(n).name[:1] != "."]
    tables = [n for n in files if n.lower().endswith((".csv", ".tsv"))] or files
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
    ranked = sorted(filter(_is_possible, decodings), key=lambda one: order.index(one.encoding))
    match = min(ranked, key=lambda one: "\0" in str(one), default=None)
    if match is None:
        findings.add(fatal(f"it is not in {stated}") if stated else UNKNOWN_ENCODING)
        return ""
    text = str(match)
    if "\0" in text:
        findings.add(fatal("this is not a text file: it holds zero bytes"))
        return ""
    if _JSON.match(text):
        findings.add(fatal("this is JSON or JSON Lines; save it as CSV, with a column of IDs"))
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
    """Nearly any bytes decode as UTF-16, but a real table starts with an ASCII heading or ID."""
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
