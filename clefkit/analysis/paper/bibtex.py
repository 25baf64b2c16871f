"""Writes a citation as BibTeX."""

import re
import unicodedata
from urllib.parse import quote

from clefkit.api import Citation
from clefkit.output import for_latex

_PLAIN_DOI = re.compile(r"[\w./:;()-]+", re.ASCII)


def as_bibtex(citation: Citation) -> str:
    """Return the entry as ASCII, in which no text can act as LaTeX or BibTeX.

    As usual, a document needs the package url or hyperref for a URL or DOI.
    """
    fields = {name: _field(name, text) for name, text in citation.fields.items()}
    if not _PLAIN_DOI.fullmatch(fields.get("doi", "-")):
        # Some styles pass a DOI as an argument, in which a `%` starts a comment.
        notes = [fields.get("note"), "doi: " + _text(fields.pop("doi"))]
        fields["note"] = ". ".join(filter(None, notes))
    names = " and ".join(map(_name, citation.authors))
    # Without authors, a style sorts and labels the entry by `key`.
    head = {"author": names} if names else {"key": fields["title"]}
    lines = "".join(f"  {name} = {{{text}}},\n" for name, text in (head | fields).items())
    return f"@{citation.entry_type}{{{citation.key},\n{lines}}}\n"


def _name(author: str) -> str:
    if author == "others":
        return author
    family, _, given = (
        part.strip() for part in unicodedata.normalize("NFC", author).partition(",")
    )
    # A style may shorten each given name to its first character.
    words = ["".join(map(_letter, word)) for word in given.split()]
    if not (family and words) or "," in given or "(U+" in "".join(words):
        return _unchanged(author)
    given = " ".join(f"{{{word}}}" if word.lower() == "and" else word for word in words)
    return f"{_unchanged(family)}, {given}"


def _letter(letter: str) -> str:
    """Escape a character so that BibTeX takes it as one."""
    latex = _text(letter)
    return f"{{{latex}}}" if latex.startswith("\\") else latex


def _field(name: str, text: str) -> str:
    if name == "url":  # It is set verbatim, and a `%` in it already starts an escape.
        return quote(text.strip(), safe="/:;?=&#%+,@()!*'", errors="replace")
    if name == "doi":
        return text.strip()
    if name == "pages":
        return "--".join(map(_text, re.split("[-\N{EN DASH}]+", text)))
    return _unchanged(text) if name in ("title", "edition") else _text(text)


def _unchanged(text: str) -> str:
    """Brace the text, so that BibTeX neither splits it nor changes its capitals."""
    latex = _text(text)
    # It would take a group that starts with a backslash for one accented letter.
    return "{" + "{}" * latex.startswith("\\") + latex + "}"


def _text(text: str) -> str:
    # BibTeX counts braces even after a backslash.
    latex = for_latex(" ".join(text.split()))
    return latex.replace(r"\{", r"\textbraceleft{}").replace(r"\}", r"\textbraceright{}")
