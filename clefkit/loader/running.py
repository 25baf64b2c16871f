"""The blocks in which a command runs plugins, which explain an exit or a full GPU."""

import signal
import sys
import traceback
from _sitebuiltins import Quitter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeVar, cast

from clefkit.errors import ClefkitError

T = TypeVar("T")

_pinned: ContextVar[dict[Hashable, Any] | None] = ContextVar("pinned", default=None)


@contextmanager
def running_plugins() -> Iterator[None]:
    """Read each plugin's source once in this block, and turn `sys.exit()` into an error."""
    outer = _pinned.get()
    token = _pinned.set({} if outer is None else outer)
    try:
        with failing_on_exit():
            yield
    finally:
        _pinned.reset(token)


@contextmanager
def failing_on_exit() -> Iterator[None]:
    """Turn `sys.exit()` into an error. It is a plugin's, and would pass for a success."""
    try:
        yield
    except SystemExit as error:
        if _is_from_signal(error):
            raise
        raise ClefkitError(
            f"A plugin {describe_exit(error)}. It must return, or raise ClefkitError to fail."
        ) from error


def pinned(key: Hashable, read: Callable[[], T]) -> T:
    """Return `read()`, or its first result in this block, whatever is edited during a build."""
    if (known := _pinned.get()) is None:
        return read()
    if key not in known:
        known[key] = read()
    return cast(T, known[key])


def describe_exit(error: SystemExit) -> str:
    """Say where the exit was asked for, as in "called sys.exit(2) in fit (mine.py, line 9)"."""
    # `exit()` is written in Python, and so is `sys.exit` once a library such as wandb wraps it.
    exits = {getattr(sys.exit, "__code__", None), Quitter.__call__.__code__}
    calls = [(frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    own = [(code, line) for code, line in calls if Path(code.co_filename).name != "argparse.py"]
    code, line = next(call for call in reversed(own) if call[0] not in exits)
    what = f"called sys.exit({'' if error.code is None else repr(error.code)})"
    if len(own) < len(calls):
        what = "let argparse read clefkit's command line and exit"
    return f"{what} in {code.co_name} ({Path(code.co_filename).name}, line {line})"


def _is_from_signal(error: SystemExit) -> bool:
    """Say whether a signal's handler asked for the exit, which must then be obeyed."""
    handlers = {
        getattr(signal.getsignal(number), "__code__", None) for number in signal.valid_signals()
    }
    return any(frame.f_code in handlers for frame, _ in traceback.walk_tb(error.__traceback__))


@contextmanager
def explaining_full_gpu() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        torch = sys.modules.get("torch")  # A build with no neural model never imports it.
        if torch is None or not isinstance(error, torch.OutOfMemoryError):
            raise
        raise ClefkitError(
            "The GPU ran out of memory. Free it of other programs, or choose a smaller model or "
            "smaller images, and repeat the command. Finished steps are kept."
        ) from error
