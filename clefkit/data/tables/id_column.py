"""Finds a table's column of IDs, and tells its header from a first row.

The data's own IDs decide where they are at hand. Otherwise the table's other rows are the evidence.
"""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from difflib import SequenceMatcher
from operator import eq
from typing import TypeAlias

from clefkit.data.ids import id_of_file, id_pattern, is_image_name
from clefkit.data.tables.headings import (
    ID_NAMES,
    INDEX_NAMES,
    LABEL_WORD,
    MIN_CAPTION_WORDS,
    filled_cells,
    has_cui,
    has_word,
    heading_words,
    mostly,
    plain_heading,
    task_named,
)

KnownIds: TypeAlias = Callable[[], Collection[str]]
"""Returns the data's IDs. It may be slow, so a table with the usual header never calls it."""
Records: TypeAlias = Sequence[Sequence[str]]

_ID_WORDS = ID_NAMES | {"name", "path"}
_FULL_STOPS = (".", "\N{IDEOGRAPHIC FULL STOP}")
_PREDICTED = re.compile(r"predict(ed|ions?)|generated")
_LONGEST_NAME = 255
# One wrong character in `img_1` leaves this much of it.
_MISTYPED = 0.8


def columns_naming(known: Collection[str], rows: Records, columns: Iterable[int]) -> list[int]:
    """Return the columns that name the most of the `known` images, or over half as many."""
    cells = {at: filled_cells(rows, at) for at in columns}
    # Row numbers match numeric IDs by chance, so they count only where no column rivals them.
    rivalled = any(_could_be_ids(own) and not counts_rows(own) for own in cells.values())
    found = {
        at: sum(image_id in known for image_id in set(map(id_of_file, own)))
        for at, own in cells.items()
        if not (rivalled and counts_rows(own))
    }
    most = max(found.values(), default=0)
    return [at for at, count in found.items() if 2 * count > most]


def find_id_column(header: Sequence[str], rows: Records, known: Collection[str]) -> int:
    """Return the column that names the images. Headings and the look of cells break a tie."""
    names = list(map(plain_heading, header))
    usual = [at for at, name in enumerate(names) if name in ID_NAMES]
    usual.sort(key=lambda at: names[at] != "id")
    naming = columns_naming(known, rows, range(len(header)))
    # Numbers under a heading such as `ID` are IDs if the data has them, however they run.
    if usual and mostly(id_of_file(cell) in known for cell in filled_cells(rows, usual[0])):
        return usual[0]
    if headed := [at for at in usual if at in naming or not naming]:
        return headed[0]

    def rank(at: int) -> tuple[bool, ...]:
        cells = filled_cells(rows, at)
        is_unique, is_file = len(set(cells)) == len(cells), mostly(map(is_image_name, cells))
        return not counts_rows(cells), is_unique, _is_id_heading(header[at]), is_file

    likely = [
        at
        for at, heading in enumerate(header)
        if _could_be_ids(cells := filled_cells(rows, at))
        and (at == 0 or not all(map(str.isdigit, cells)) or _is_id_heading(heading))
    ]
    return max(naming or likely or [0], key=rank)


def rival_id_columns(
    header: Sequence[str], rows: Records, column: int, known: Collection[str]
) -> list[int]:
    """Return the columns before `column` that give each row another of the `known` images."""

    def ids_in(at: int) -> list[str]:
        return list(map(id_of_file, filled_cells(rows, at)))

    def is_rival(at: int) -> bool:
        ids = ids_in(at)
        if plain_heading(header[at]) in INDEX_NAMES or len(set(ids)) < len(ids):
            return False
        if counts_rows(ids) and _is_id_heading(header[column]):
            return False
        return mostly(key in known for key in ids) and not mostly(map(eq, ids, ids_in(column)))

    return [] if plain_heading(header[column]) == "id" else list(filter(is_rival, range(column)))


def id_column_without_header(rows: Records, known: Collection[str]) -> int:
    """Return the first column, unless another names the images or the first holds labels."""
    width, first = max(map(len, rows), default=0), filled_cells(rows, 0)
    holds_labels = mostly(map(_is_phrase, first)) and not any(map(is_image_name, first))
    if holds_labels or columns_naming(known, rows, range(width)):
        return find_id_column([""] * width, rows, known)
    return 0


def is_header_of(cells: Sequence[str], rows: Records, column: int, known: Collection[str]) -> bool:
    """Say whether a record is the header of `rows`. In doubt it is a row, which gets reported."""
    name, ids = id_of_file(cells[column].strip()), list(map(id_of_file, filled_cells(rows, column)))
    others = {at: cell.strip() for at, cell in enumerate(cells) if at != column and cell.strip()}
    below = {at: filled_cells(rows, at) for at in others}
    phrases = [others[at] for at in others if mostly(map(_is_phrase, below[at]))]
    are_known = mostly(image_id in known for image_id in ids)
    if not rows:
        return plain_heading(name) in ID_NAMES
    if name in known and name not in ids:
        return False
    if _numbers_columns(cells) and (phrases or not _resembles(name, ids)):
        return True
    if name in known or name in ids or any(is_image_name(cell.strip()) for cell in cells):
        return False
    if column and not are_known and _could_be_ids(cells[:1]) and _could_be_ids(below.get(0, ())):
        return False  # A row whose label reads like a heading.
    if plain_heading(name) in ID_NAMES:
        return True
    has_words = " " in name and not any(" " in image_id for image_id in ids)
    if any(_is_label(others[at], below[at], by_length=not has_words) for at in others):
        return False
    names_ids, names_labels = _is_id_heading(name), any(map(_is_label_heading, others.values()))
    if _has_digit(name):  # So do nearly all IDs, so both headings must speak against it.
        is_unlike = names_ids or (are_known and not _resembles(name, ids))
        return names_labels and is_unlike and id_pattern(name) not in map(id_pattern, ids)
    if names_ids:
        return not mostly(_is_id_heading(other) and not _has_digit(other) for other in ids)
    if _resembles(name, ids) or (len(cells) > 1 and not others):
        return False
    differs_in_labels = not all(map(_is_phrase, phrases))
    signs = (names_labels, has_words, are_known, mostly(map(_has_digit, ids)), differs_in_labels)
    return sum(signs) > 1


def is_plainly_header(cells: Sequence[str]) -> bool:
    """Say whether the words of a header confirm that it is one."""
    named = (_is_id_heading(cell) or _is_label_heading(cell) for cell in cells)
    return _numbers_columns(cells) or any(named)


def _is_id_heading(heading: str) -> bool:
    return plain_heading(heading) in ID_NAMES or not _ID_WORDS.isdisjoint(
        heading_words(heading)[-1:]
    )


def _is_label_heading(heading: str) -> bool:
    """Say whether it names labels. Words such as `target` may also occur in a caption."""
    word = _PREDICTED if " " in heading.strip() else LABEL_WORD
    return has_word(heading, word) or any(map(task_named, heading_words(heading)))


def _is_label(cell: str, below: Sequence[str], *, by_length: bool) -> bool:
    is_long = by_length and len(cell.split()) >= MIN_CAPTION_WORDS and not _is_label_heading(cell)
    return is_long or has_cui(cell) or cell.endswith(_FULL_STOPS) or cell in below


def _is_phrase(cell: str) -> bool:
    return " " in cell or has_cui(cell) or cell.endswith(_FULL_STOPS)


def _has_digit(text: str) -> bool:
    return any(map(str.isdigit, text))


def _resembles(name: str, ids: Sequence[str]) -> bool:
    """Say whether a name could be one of these IDs, but for its number or a typing error."""
    own = id_pattern(name[:_LONGEST_NAME])
    patterns = {id_pattern(image_id[:_LONGEST_NAME]) for image_id in ids}
    return any(SequenceMatcher(None, own, other).ratio() >= _MISTYPED for other in patterns)


def _could_be_ids(cells: Sequence[str]) -> bool:
    def could_be_id(cell: str) -> bool:
        is_decimal = re.fullmatch(r"-?\d*[.,]\d+(e-?\d+)?", cell)
        return is_image_name(cell) or (_has_digit(cell) and not (_is_phrase(cell) or is_decimal))

    return mostly(map(could_be_id, cells))


def counts_rows(cells: Sequence[str]) -> bool:
    """Say whether a column starts by counting, from 0 or 1. A sample's later rows have gaps."""
    return any(list(cells[:3]) == list(map(str, range(at, at + len(cells[:3])))) for at in (0, 1))


def _numbers_columns(cells: Sequence[str]) -> bool:
    """Say whether the cells are headings such as `0,1` or `Column1,Column2`, after any index."""
    names = [cell.strip() for cell in cells if cell.strip()]
    stem = names[0][:-1] if names else ""
    if len(names) == 1:
        return names == ["0"]
    return any(names == [f"{stem}{n}" for n in range(at, at + len(names))] for at in (0, 1))
