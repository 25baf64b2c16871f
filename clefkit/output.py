"""What clefkit prints: escaped text, progress, and the reporters that show or hide messages."""

import html
import logging
import re
import sys
import time
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import timedelta
from importlib import import_module
from pathlib import Path
from typing import Any

from clefkit.api import Reporter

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
    "Æ": r"\AE{}",
    "Ø": r"\O{}",
    "Ł": r"\L{}",
    "\N{LATIN SMALL LETTER DOTLESS I}": r"\i{}",
    "\N{EN DASH}": "{--}",
    "\N{EM DASH}": "{---}",
    "\N{NO-BREAK SPACE}": "~",
    "\N{LEFT SINGLE QUOTATION MARK}": "{`}",
    "\N{RIGHT SINGLE QUOTATION MARK}": "{'}",
    "“": "{``}",
    "”": "{''}",
    "≤": r"\ensuremath{\leq}",
    "≥": r"\ensuremath{\geq}",
    "±": r"\ensuremath{\pm}",
    "\N{MULTIPLICATION SIGN}": r"\ensuremath{\times}",
}
_LATEX_ACCENTS = dict(
    zip(
        "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327",
        "`'^~=u.\"rHvc",
        strict=True,
    )
)
_LONGEST_UNBROKEN = 16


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


def for_latex(text: str, *, breakable: bool = False) -> str:
    """Return ASCII that needs no package. A letter that pdfLaTeX lacks becomes its code point.

    With `breakable`, a line may break inside a long name or path.
    """
    letters = unicodedata.normalize("NFC", one_line(text))
    words = (_latex_word(word, breakable) for word in letters.split(" "))
    return " ".join(words)


def _latex_word(word: str, breakable: bool) -> str:
    written, unbroken = "", 0
    for letter, following in zip(word, [*word[1:], ""], strict=False):
        latex = _latex_letter(letter)
        written += latex + "{}" * (letter == following and letter in "-,")  # No ligature.
        unbroken += len(latex) if latex.startswith("(U+") else 1
        is_joint = letter in "/\\_,=+-" and len(word) > _LONGEST_UNBROKEN
        if breakable and following and (is_joint or unbroken >= _LONGEST_UNBROKEN):
            written, unbroken = written + r"\allowbreak{}", 0
    return written


def _latex_letter(letter: str) -> str:
    if letter.isascii() or letter in _LATEX:
        return _LATEX.get(letter, letter)
    base, *accents = list(unicodedata.normalize("NFD", letter))
    if base.isascii() and base.isalpha() and len(accents) == 1 and accents[0] in _LATEX_ACCENTS:
        return f"\\{_LATEX_ACCENTS[accents[0]]}{{{base}}}"
    return f"(U+{ord(letter):04X})"


_SECONDS_TO_REPORT_RESUMED = 1


class Meter:
    def __init__(self, description: str, total: int) -> None:
        self.description = description.strip()
        self.total = total
        self.done = 0
        self._started = time.monotonic()
        self._resumed: int | None = None

    def advance(self, count: int) -> None:
        self.done += count
        if self._resumed is None:
            # Resumed work first reports all that it did before, which must not count as speed.
            self._resumed = count if self.seconds < _SECONDS_TO_REPORT_RESUMED else 0

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    @property
    def rate(self) -> float:
        """Items per second, or 0 while that is unknown."""
        seconds = self.seconds
        return (self.done - (self._resumed or 0)) / seconds if seconds else 0.0

    def __str__(self) -> str:
        text = f"{self.description}: {self.done:,} of {self.total:,}"
        if (rate := self.rate) <= 0:
            return text
        speed = f"{rate:,.1f}/s" if rate >= 1 else f"{1 / rate:,.1f} s each"
        left = timedelta(seconds=round(max(0, self.total - self.done) / rate))
        return f"{text}, {speed}, {left} left"


_SECONDS_BETWEEN_UPDATES = 0.5


def in_notebook() -> bool:
    """IPython's shell has a kernel in Jupyter, Colab and Kaggle, and none in a terminal."""
    get_shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)
    return hasattr(get_shell(), "kernel")


class NotebookReporter(Reporter):
    """Warnings still go to the logger, which shows them by default."""

    def note(self, message: str) -> None:
        if logging.getLogger("clefkit").isEnabledFor(logging.INFO):
            super().note(message)  # The user's own handlers show it.
        else:
            sys.stdout.write(f"{for_terminal(message)}\n")

    @contextmanager
    def progress(self, description: str, total: int) -> Iterator[Callable[[int], None]]:
        meter, shown_at = Meter(description, total), time.monotonic()
        output: Any = None  # Made at the first update, so that quick work leaves no empty output.

        def advance(count: int) -> None:
            nonlocal output, shown_at
            meter.advance(count)
            if time.monotonic() - shown_at < _SECONDS_BETWEEN_UPDATES:
                return
            if output:
                output.update(_bar(meter), raw=True)
            else:
                display = import_module("IPython.display").display
                output = display(_bar(meter), raw=True, display_id=True)
            shown_at = time.monotonic()

        try:
            yield advance
        finally:
            if output:
                output.update({"text/plain": "", "text/html": ""}, raw=True)


def _bar(meter: Meter) -> dict[str, str]:
    text = for_terminal(str(meter))
    bar = f'<progress value="{meter.done}" max="{meter.total}"></progress>'
    return {"text/plain": text, "text/html": f"{bar} <code>{html.escape(text)}</code>"}


def default_reporter() -> Reporter:
    """The reporter of a Python call that was given none."""
    return NotebookReporter() if in_notebook() else Reporter()


class WarningLog(Reporter):
    """Passes each warning on once, and keeps it for the run's manifest or the report."""

    def __init__(self, reporter: Reporter | None) -> None:
        self._reporter = reporter or default_reporter()
        self._progress = self._reporter
        self.warnings: list[str] = []

    def note(self, message: str) -> None:
        self._progress.note(message)

    def warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.append(message)
            self._reporter.warn(message)

    def progress(
        self, description: str, total: int
    ) -> AbstractContextManager[Callable[[int], None]]:
        return self._progress.progress(description, total)

    @contextmanager
    def only_progress(self, description: str, total: int) -> Iterator[Callable[[int], None]]:
        """Show this bar in place of the notes and bars of the many small steps in the block."""
        with self.progress(description, total) as advance:
            shown, self._progress = self._progress, SilentReporter()
            try:
                yield advance
            finally:
                self._progress = shown


class SilentReporter(Reporter):
    def note(self, message: str) -> None:
        pass

    def warn(self, message: str) -> None:
        pass


def short_path(path: Path) -> Path:
    """Return a path relative to the working directory, if it lies inside that."""
    with suppress(ValueError):
        return path.relative_to(Path.cwd())
    return path


def duration(seconds: float) -> str:
    """Write a time as `--time` takes it, such as 90s, 45m or 2.5h."""
    if seconds < 120:
        return f"{seconds:.0f}s"
    return f"{seconds / 60:.0f}m" if seconds < 7200 else f"{seconds / 3600:.1f}h"
