"""What a column's heading and cells say about its content: IDs, labels or something else."""

import re
from collections.abc import Iterable, Sequence

from clefkit.api import Task

ID_NAMES = {"id", "ids", "imageid", "image", "imagename", "filename", "file"}
INDEX_NAMES = ("", "index", "unnamed:0")
"""The headings that pandas gives its index."""
TASK_OF_NAME: dict[str, Task] = {
    **dict.fromkeys(("cuis", "cui", "concepts", "concept", "tags"), "concepts"),
    **dict.fromkeys(("caption", "captions"), "captions"),
}

PREDICTION_WORD = re.compile(r"pred\w*|generat\w+|hyp\w*|outputs?|candidates?|answer")
GOLD_WORD = re.compile(r"gold|true|truth|refs?|references?|target|gt")
LABEL_WORD = re.compile(rf"{PREDICTION_WORD.pattern}|{GOLD_WORD.pattern}|labels?|captions?|text")
SCORE_WORD = re.compile(r"(score|prob|probabilitie|confidence|logit)s?")
METADATA_WORD = re.compile(
    r"(attribution|author|comment|concept|cui|date|file|image|licen[cs]e|link|modality|model|name"
    r"|note|path|prompt|question|remark|source|strategy|time|title|type|url)s?"
)
# Shorter cells that mostly repeat are settings or categories.
MIN_CAPTION_WORDS = 4


def mostly(answers: Iterable[object]) -> bool:
    """Say whether at least half are true. Half suffices, for one row under an unknown header."""
    listed = list(map(bool, answers))
    return bool(listed) and 2 * sum(listed) >= len(listed)


def plain_heading(name: str) -> str:
    return re.sub(r"[\s_\-\"'#\ufeff]", "", name).lower()


def heading_words(heading: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", heading)]


def has_word(heading: str, word: re.Pattern[str]) -> bool:
    return any(map(word.fullmatch, heading_words(heading)))


def task_named(heading: str) -> Task | None:
    """Return the task of a heading such as `Caption`, or JSON's nested `Description.Caption`."""
    return TASK_OF_NAME.get(plain_heading(heading).rpartition(".")[2])


def is_header(cells: Sequence[str]) -> bool:
    """Say whether a line is a header by its spelling alone."""
    names = [plain_heading(cell) for cell in cells if cell.strip()]
    if any(name in TASK_OF_NAME or name == "attribution" for name in names):
        return any(name in ID_NAMES for name in names)
    return bool(names) and names[0] in ID_NAMES and not any(map(str.isdigit, "".join(names)))


def has_cui(cell: str) -> bool:
    return re.search(r"[Cc]\d{7}", cell) is not None


def could_hold(task: Task, heading: str, cells: Sequence[str]) -> bool:
    """Say whether a column could hold the task's labels."""
    have_cuis = mostly(has_cui(cell) for cell in cells if len(cell) > 2)
    if task == "concepts":
        return have_cuis and not has_word(heading, SCORE_WORD)
    if have_cuis or not mostly(re.search(r"[^\W\d]{2}", cell) for cell in cells):
        return False
    if has_word(heading, LABEL_WORD):
        return True
    if (words := heading_words(heading)) and all(map(METADATA_WORD.fullmatch, words)):
        return False
    lengths = [len(re.findall(r"[^\W\d]{2,}", cell)) for cell in cells]
    vary = 2 * len(set(cells)) > len(cells)
    return mostly(length >= (2 if vary else MIN_CAPTION_WORDS) for length in lengths)


def filled_cells(rows: Iterable[Sequence[str]], column: int) -> list[str]:
    return [cell for row in rows if column < len(row) and (cell := row[column].strip())]
