"""Chooses the column that holds a table's labels. Two plausible columns are a fault."""

import re
from collections.abc import Sequence
from dataclasses import replace

from clefkit.api import Task
from clefkit.data.tables.cells import mostly
from clefkit.data.tables.findings import Cause, Findings, doubt, fatal
from clefkit.data.tables.shape import TASK_OF_NAME, Shape, plain_heading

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


def choose_column(
    shape: Shape,
    header: Sequence[str],
    rows: Sequence[Sequence[str]],
    wanted: Task | None,
    stated: str | None,
    findings: Findings,
) -> Shape:
    """Return `shape` with its label column set. `rows` are the table's first rows."""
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

    has_index = min(shape.id_column, column) > 0 and names[0] in ("", "index", "unnamed:0")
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
