"""Shows a Python call's notes and progress in a notebook's cell. It needs no widgets."""

import html
import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from clefkit.api import Reporter
from clefkit.escaping import for_terminal
from clefkit.progress import Meter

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
