"""Reads tables of plain cells: the name of each concept, and each image's attribution."""

import re
from dataclasses import dataclass
from pathlib import Path

from clefkit.api import Reporter
from clefkit.data.ids import id_of_file, is_image_name
from clefkit.data.tables.findings import Findings
from clefkit.data.tables.headings import mostly, plain_heading
from clefkit.data.tables.id_column import KnownIds
from clefkit.data.tables.shape import Shape, find_shape
from clefkit.data.tables.text import read_lines, read_records
from clefkit.errors import ClefkitError

_CUI = re.compile(r"[Cc][0-9]+")
_USUAL_HEADING = re.compile(r"(canonical|concept|cui|preferred)name")
_NAME_HEADING = re.compile(r"name|term|description|label|\b(concepts?|str)\b")
_ATTRIBUTION_HEADING = re.compile(r"attribution|credit|citation")
_ARTICLE_ID = re.compile(r"(?<![a-z])pmc\d{4,}|\b10\.\d{4,}/[^\s\])]*\w", re.IGNORECASE)
_ARTICLE_HEADING = re.compile(r"(article|case|paper|patient|pm|pmc|pubmed|study)(id)?")
_LINK_HEADING = re.compile(r"(article|source)?(link|url)")
_AUTHOR_OR_YEAR = re.compile(r"\bet al\b|\b(19|20)\d\d\b")
_BLANKS = {"", "-", "n/a", "na", "nan", "none", "null", "unknown"}
_ROWS_SAMPLED = 50

CREDIT = "credit:"
"""Starts the name of an article that is known only by its credit line, which others may share."""


@dataclass(frozen=True)
class Cells:
    """A table as plain cells, for one that does not hold one label for each image."""

    path: Path
    shape: Shape
    header: list[str]
    """Empty unless the table has a column of IDs. Any other header is the first of `rows`."""
    rows: list[list[str]]
    lines: list[int]
    """The line on which each row starts."""

    @property
    def headings(self) -> list[str]:
        return list(map(plain_heading, self.header))

    @property
    def ids(self) -> list[str]:
        return list(map(id_of_file, self.column(self.shape.id_column)))

    def column(self, index: int) -> list[str]:
        return [row[index] if index < len(row) else "" for row in self.rows]

    def pairs(self) -> dict[str, str]:
        """Map the first column to the second. The table must have a header, recognised or not."""
        rows = self.rows if self.header else self.rows[1:]
        return {row[0]: row[1] for row in rows if len(row) > 1}


def read_cells(
    path: Path,
    encoding: str | None = None,
    *,
    reporter: Reporter | None = None,
    lines: int | None = None,
    known: KnownIds = tuple,
) -> Cells:
    """Read a file's rows. With `lines`, read only that many lines and ignore their faults.

    `reporter` is warned of every guess, such as that of the encoding.
    """
    findings = Findings()
    source = read_lines(path, findings, encoding, limit=lines)
    text, shape = source.lines, find_shape(source, findings, known)
    # Only the submissions of 2021 to 2023 have no quoting at all.
    quoting = "csv" if shape.quoting == "none" else shape.quoting
    records = {
        line: [cell.strip() for cell in cells]
        for line, cells in read_records(text, shape.first_row, shape.delimiter, quoting, findings)
        if "".join(cells).strip()
    }
    if not lines:
        findings.require_usable(path, reporter)
    header = source.keys or records.get(shape.header_line or 0, [])
    rows = {line: cells for line, cells in records.items() if cells != header}
    return Cells(path, shape, header, list(rows.values()), list(rows))


def name_columns(cells: Cells, *, known: bool = False) -> tuple[int, int] | None:
    """Return the indices of the CUI column and the name column, or None for any other table.

    Unless the file is `known` to hold names, a header must say so: the column could hold types.
    """
    rows = cells.rows[:_ROWS_SAMPLED]
    first = next((at for at, row in enumerate(rows) if any(map(_CUI.fullmatch, row))), 0)
    width = max(map(len, rows[first:]), default=0)
    columns = [cells.column(at)[first:_ROWS_SAMPLED] for at in range(width)]
    # The rows above the first CUI count as the header, which may include a title.
    headings = cells.headings or [
        " ".join(map(plain_heading, cells.column(at)[:first])) for at in range(width) if first
    ]
    cuis = [at for at, column in enumerate(columns) if mostly(map(_CUI.fullmatch, column))]
    texts = [at for at, column in enumerate(columns) if mostly(map(_could_be_name, column))]
    if cells.headings and not known and cells.shape.id_column in texts:
        return None  # Its ID column holds text, so its rows are images.
    others = [at for at in range(width) if at not in cuis and any(columns[at])]
    heading = dict(enumerate(headings))
    named = [at for at in others if _USUAL_HEADING.fullmatch(heading.get(at, ""))]
    # Where the first column holds no CUIs, one headed `name` may hold images' names.
    named += [at for at in others if heading.get(at) == "name" and (known or cuis == [0])]
    if known or not headings:
        named += texts
    named += [at for at in texts if _NAME_HEADING.search(heading.get(at, ""))]
    if known:
        named += others
    return (cuis[0], named[0]) if cuis and named else None


def concept_names(cells: Cells) -> dict[str, str]:
    if (columns := name_columns(cells, known=True)) is None:
        if len(cells.rows) > 1:
            raise ClefkitError(f"{cells.path} needs a column of CUIs and a column of their names.")
        return {}
    pairs = zip(*map(cells.column, columns), strict=True)
    return {cui.upper(): name for cui, name in pairs if _CUI.fullmatch(cui)}


def attribution_column(cells: Cells) -> int | None:
    found = (at for at, name in enumerate(cells.headings) if _ATTRIBUTION_HEADING.search(name))
    return next(found, None)


def attributions(cells: Cells) -> dict[str, str]:
    """Return each image's attribution column or, without one, the rest of its row."""
    if (column := attribution_column(cells)) is not None:
        return dict(zip(cells.ids, cells.column(column), strict=True))
    return {
        image_id: ", ".join(
            cell
            for at, cell in enumerate(row)
            if cell and at != cells.shape.id_column and not is_image_name(cell)
        )
        for image_id, row in zip(cells.ids, cells.rows, strict=True)
    }


def articles(cells: Cells) -> dict[str, str]:
    """Return a name for each image's article: a PMCID or DOI, another ID, a link or its credit."""
    columns = [
        at
        for pattern in (_ARTICLE_HEADING, _LINK_HEADING)
        for at, heading in enumerate(cells.headings)
        if pattern.fullmatch(heading) and at != cells.shape.id_column
    ]
    credits, found = attributions(cells), {}
    for image_id, row in zip(cells.ids, cells.rows, strict=True):
        named = (row[at] for at in columns if at < len(row) and row[at].lower() not in _BLANKS)
        credit = CREDIT + credits[image_id] if _AUTHOR_OR_YEAR.search(credits[image_id]) else ""
        found[image_id] = article_in(" ".join(row)) or next(named, credit)
    return found


def article_in(text: str) -> str:
    """Return the text's first PMCID, else its first DOI, else an empty string."""
    found = [name.upper() for name in _ARTICLE_ID.findall(text)]
    return min(found, key=lambda name: not name.startswith("PMC"), default="")


def _could_be_name(cell: str) -> bool:
    # Image IDs and counts end in a digit, as few names do.
    return bool(cell) and not cell[-1].isdigit() and not is_image_name(cell)
