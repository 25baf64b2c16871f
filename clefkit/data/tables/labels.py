"""Parses a cell into a label: a tuple of CUIs, or a caption."""

import re
from collections.abc import Sequence

from clefkit.api import Concepts, Task
from clefkit.data.tables.findings import Cause, Findings, Severity, doubt, fatal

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
MODEL_TOKENS = doubt("tokenizer symbols in a caption")

_CLEAN_CONCEPTS = re.compile(r"C[0-9]{7}(;C[0-9]{7})*")
_CUI = re.compile(r"C[0-9]+")
_LIKE_CONCEPTS = re.compile(r"\W*[Cc][0-9]{3,}\b|[0-9]+(;[0-9]+)+$")
_COLLECTION = re.compile(r"\[.*\]|\(.*\)|\{.*\}|set\(\)", re.DOTALL)
_SYMBOL = re.compile(r"</?(s|pad|unk|eos|bos|sos)>|<\|\w+\|>|\[(CLS|SEP|PAD|UNK|MASK)\]", re.I)
_PLACEHOLDERS = {"nan", "none", "null", "na", "n/a", "#n/a", "#name?", "<na>"}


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
    elif symbol := _SYMBOL.search(caption):
        findings.add(MODEL_TOKENS, line, symbol[0])
    return caption
