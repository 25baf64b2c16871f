"""Markdown that a code host and MkDocs render alike."""

import inspect
import re
from collections.abc import Iterable, Sequence

_CODE_OR_MARK = re.compile(r"(^```.*?^```|(?<=\n\n)(?:    [^\n]*\n*)+|`[^`]+`)|([<*])", re.M | re.S)
_LIST_OR_TABLE = re.compile(r"^(?!- |\d+\. |[| ])(.+\n)(?=- |1\. |\|)", re.M)


def blocks(*parts: str) -> str:
    """Join paragraphs, tables and sections, leaving out the empty ones."""
    return "\n\n".join(filter(None, parts))


def prose(docstring: str | None) -> str:
    """Return a docstring as Markdown. Outside code, `<` and `*` stand for themselves."""
    escapes = {"<": "&lt;", "*": r"\*"}
    text = inspect.cleandoc(docstring or "")
    text = _CODE_OR_MARK.sub(lambda found: found[1] or escapes[found[2]], text)
    return _LIST_OR_TABLE.sub(r"\1\n", text)  # MkDocs needs a blank line before either.


def summary(docstring: str | None) -> str:
    return prose(docstring).partition("\n\n")[0]


def code(text: str) -> str:
    return f"`` {text} ``" if "`" in text else f"`{text}`"


def fenced(language: str, text: str) -> str:
    return f"```{language}\n{text.strip()}\n```"


def anchor(heading: str) -> str:
    """Return the anchor that code hosts give a heading."""
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


def link(heading: str) -> str:
    """Return a link to a heading of the same page."""
    return f"[`{heading}`](#{anchor(heading)})"


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return a table, or nothing if it has no rows."""
    lines = [_line(row) for row in rows]
    return "\n".join([_line(headings), "|---" * len(headings) + "|", *lines]) if lines else ""


def _line(cells: Sequence[str]) -> str:
    return "| " + " | ".join(" ".join(cell.split()).replace("|", r"\|") for cell in cells) + " |"
