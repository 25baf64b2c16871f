"""Results on standard output; notes, progress and errors on standard error."""

import io
import json
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from typing import TYPE_CHECKING, Any

import typer
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from clefkit.api import Reporter
from clefkit.errors import ClefkitError, UsageError
from clefkit.loader.running import failing_on_exit
from clefkit.output import Meter, for_terminal
from clefkit.store.files import explaining_failed_writes, is_full_disk

if TYPE_CHECKING:
    from rich.progress import Progress

_UNLIMITED_WIDTH = 10_000
_SECONDS_BETWEEN_PROGRESS_LINES = 60
_SECONDS_TO_MEASURE = 5  # The first items are slow, and would give a wrong time left.


def plain(text: object, style: str = "") -> Text:
    """Return text that Rich will not parse as markup, with control characters escaped."""
    return Text(for_terminal(str(text)), style=style)


def say(text: object = "", style: str = "") -> None:
    Console().print(plain(text, style), soft_wrap=True)


def print_json(value: Any) -> None:
    typer.echo(json.dumps(value, indent=2, default=str))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading in headings:
        table.add_column(plain(heading), overflow="fold")
    for row in rows:
        table.add_row(*(plain(f"{cell:.4f}" if isinstance(cell, float) else cell) for cell in row))
    Console(width=None if sys.stdout.isatty() else _UNLIMITED_WIDTH).print(table)


@contextmanager
def handling_errors(as_json: bool) -> Iterator[None]:
    """Turn a user error into a message and an exit code. Stray prints go to standard error."""
    try:
        with redirect_stdout(sys.stderr), explaining_failed_writes(), failing_on_exit():
            yield
    except (ClefkitError, OSError) as error:
        _print_error(error)
        if as_json:
            print_json({"error": str(error)})
        raise typer.Exit(2 if isinstance(error, UsageError) else 1) from None
    except KeyboardInterrupt:
        typer.echo("Interrupted. Finished steps are kept: repeat the command to resume.", err=True)
        raise typer.Exit(130) from None


@contextmanager
def guarding_stdout() -> Iterator[None]:
    """Avoid a traceback if standard output cannot encode a character, or its disk is full."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # As standard error does by default.
    try:
        yield
    except OSError as error:
        if not is_full_disk(error):
            raise
        # Python would try to write the rest as it exits, and complain again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        _print_error(
            "No space is left on the disk that standard output goes to. Free some, or send the "
            "output elsewhere, and repeat the command."
        )
        sys.exit(1)


def _print_error(error: object) -> None:
    Console(stderr=True).print(plain("Error: ", "bold red") + plain(error), soft_wrap=True)


class TerminalReporter(Reporter):
    """Prints notes, warnings and progress bars to standard error."""

    def __init__(self) -> None:
        self._console = Console(stderr=True)
        self._bars: Progress | None = None
        # One clock for all progress, as a long prediction is many parts of under a minute each.
        self._last_line = time.monotonic()

    def note(self, message: str) -> None:
        self._console.print(plain(message), soft_wrap=True)

    def warn(self, message: str) -> None:
        self._console.print(plain("Warning: ", "bold yellow") + plain(message), soft_wrap=True)

    @contextmanager
    def progress(self, description: str, total: int) -> Iterator[Callable[[int], None]]:
        # Jupyter sets FORCE_COLOR, which makes Rich take a pipe for a terminal.
        if not (self._console.is_terminal and self._console.file.isatty()):
            yield self._progress_lines(description, total)
            return
        bars = self._bars = self._bars or _make_bars(self._console)
        task = bars.add_task(plain(description).plain, total=total)
        bars.start()
        try:
            yield lambda count: bars.advance(task, count)
        finally:
            bars.remove_task(task)
            if not bars.tasks:
                bars.stop()
                self._bars = None

    def _progress_lines(self, description: str, total: int) -> Callable[[int], None]:
        """Report progress as a line a minute, for a redirected log, which can show no bar."""
        meter = Meter(description, total)

        def advance(count: int) -> None:
            meter.advance(count)
            due = time.monotonic() - self._last_line >= _SECONDS_BETWEEN_PROGRESS_LINES
            if due and meter.rate and (meter.seconds >= _SECONDS_TO_MEASURE or meter.done >= total):
                self.note(f"[{time.strftime('%Y-%m-%d %H:%M:%S')}] {meter}")
                self._last_line = time.monotonic()

        return advance


def _make_bars(console: Console) -> "Progress":
    from rich import progress  # Slow to import, and most commands show no bar.

    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        console=console,
        transient=True,
    )
