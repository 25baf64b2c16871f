"""A call in another process, which writes its reports and errors to standard output as events."""

import json
import os
import signal
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pkgutil import resolve_name
from typing import Any

from clefkit import errors
from clefkit.api import Reporter
from clefkit.distributed.group import ProcessLostError
from clefkit.errors import ClefkitError

END = "clefkit-end\n"
SECONDS_TO_SAVE = 600
"""For a checkpoint after SIGTERM. torchrun's own 30 seconds are too few for a large one."""
_EVENT = "clefkit-event "


def request(function: Callable[..., Any], arguments: Mapping[str, Any]) -> str:
    """Return one line that asks for a call of a module's function."""
    call = f"{function.__module__}:{function.__name__}"
    return json.dumps({"call": call, "arguments": arguments}, default=str)


def answer(line: bytes) -> Any:
    """Make the call of a `request`, with a `reporter` that sends events."""
    asked = json.loads(line)
    return resolve_name(asked["call"])(**asked["arguments"], reporter=_Sender())


@contextmanager
def sending_errors() -> Iterator[None]:
    """Send the block's error as an event, and go on after the block."""
    try:
        yield
    except ProcessLostError as error:  # Logged, and shown only if no process names a cause.
        sys.exit(str(error))
    except (ClefkitError, OSError) as error:
        send("error", type(error).__name__, str(error))
    except Exception:  # torchrun's long log would hide it.
        send("error", ClefkitError.__name__, f"A process failed:\n{traceback.format_exc()}")


def error_of(kind: str, message: str) -> ClefkitError:
    error: ClefkitError = getattr(errors, kind, ClefkitError)(message)
    return error


def relay(lines: Iterable[str], reporter: Reporter) -> list[list[Any]]:
    """Pass events on to the reporter, and return the others: results and errors."""
    others = []
    bars: list[tuple[ExitStack, Callable[[int], None]]] = []
    try:
        for line in lines:
            printed, _, event = line.partition(_EVENT)
            if printed.strip():
                reporter.note(printed.rstrip())
            match json.loads(event or "[]"):
                case ["note", message]:
                    reporter.note(message)
                case ["warn", message]:
                    reporter.warn(message)
                case ["error" | "result", *_] as other:
                    others.append(other)
                case ["open", description, total]:
                    stack = ExitStack()
                    bars.append((stack, stack.enter_context(reporter.progress(description, total))))
                case ["advance", depth, count]:
                    bars[depth][1](count)
                case ["close"]:
                    bars.pop()[0].close()
    finally:
        for stack, _ in reversed(bars):
            stack.close()
    return others


def send(*event: object) -> None:
    try:
        os.write(sys.stdout.fileno(), f"{_EVENT}{json.dumps(event)}\n".encode())
    except BrokenPipeError:
        signal.raise_signal(signal.SIGTERM)  # The launcher was killed, so save and stop.


class _Sender(Reporter):
    """Sends a process's reports to `relay`, in the launcher."""

    _open_bars = 0

    def note(self, message: str) -> None:
        send("note", message)

    def warn(self, message: str) -> None:
        send("warn", message)

    @contextmanager
    def progress(self, description: str, total: int) -> Iterator[Callable[[int], None]]:
        depth = self._open_bars
        self._open_bars += 1
        send("open", description, total)
        try:
            yield lambda count: send("advance", depth, count)
        finally:
            self._open_bars -= 1
            send("close")
