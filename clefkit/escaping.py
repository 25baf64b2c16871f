"""Escapes text from users' files for the terminal, CSV, Markdown and LaTeX."""

import re
import unicodedata

# Control characters, bidirectional marks and invisible characters. The joiners U+200C and U+200D
# stay, as Persian and the scripts of India are spelled with them.
_CONTROL = re.compile(
    r"[\x00-\x1f\x7f-\x9f\u061c\u200b\u200e\u200f\u2028-\u202e\u2060-\u206f\ud800-\udfff"
    r"\ufeff\ufff9-\ufffb\ufffe\uffff\U000e0000-\U000e007f]"
)
# An underscore inside a word is plain text already, and names are full of them.
_MARKDOWN = re.compile(r"[\\`*\[\]<>|&~$#!@]|:(?! )|(?<![^\W_])_|_(?![^\W_])")

_LATEX = {
    **{mark: f"\\{mark}" for mark in "#$%&_{}"},
    # Bare, these would join a neighbour in a ligature, or be read as arguments of `\\`.
    **{mark: f"{{{mark}}}" for mark in "[*`'"},
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "ß": r"\ss{}",
    "æ": r"\ae{}",
    "ø": r"\o{}",
    "ł": r"\l{}",
}
_LATEX_ACCENTS = dict(
    zip("\u0300\u0301\u0302\u0303\u0308\u030a\u030c\u0327", "`'^~\"rvc", strict=True)
)


def one_line(text: str) -> str:
    """Replace line breaks and other control characters with their backslash escapes."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def for_terminal(text: str) -> str:
    """Like `one_line`, but keep line breaks and tabs, which messages use for layout."""
    return re.sub(r"[^\n\t]+", lambda match: one_line(match[0]), text)


def for_csv(text: str) -> str:
    """Quote a cell that starts like a formula, which a spreadsheet would run."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def for_markdown(text: str) -> str:
    return _MARKDOWN.sub(r"\\\g<0>", one_line(text))


def for_latex(text: str) -> str:
    """Return ASCII that needs no package. A letter that pdfLaTeX lacks becomes its code point."""
    letters = unicodedata.normalize("NFC", one_line(text))
    return re.sub("-(?=-)", "-{}", "".join(map(_latex_letter, letters)))


def _latex_letter(letter: str) -> str:
    if letter.isascii() or letter in _LATEX:
        return _LATEX.get(letter, letter)
    base, *accents = list(unicodedata.normalize("NFD", letter))
    if base.isascii() and base.isalpha() and len(accents) == 1 and accents[0] in _LATEX_ACCENTS:
        return f"\\{_LATEX_ACCENTS[accents[0]]}{{{base}}}"
    return f"(U+{ord(letter):04X})"
