"""One of the processes that `--devices N` starts. Its standard output goes to the launcher."""

import json
import os
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from pkgutil import resolve_name

from clefkit.api import Reporter
from clefkit.distributed.group import ProcessLostError
from clefkit.distributed.launch import EVENT
from clefkit.distributed.torchrun import is_main_process
from clefkit.errors import ClefkitError


def _send(*event: object) -> None:
    try:
        os.write(sys.stdout.fileno(), f"{EVENT}{json.dumps(event)}\n".encode())
    except BrokenPipeError:
        signal.raise_signal(signal.SIGTERM)  # The launcher was killed, so save and stop.


class _Relay(Reporter):
    _open_bars = 0

    def note(self, message: str) -> None:
        _send("note", message)

    def warn(self, message: str) -> None:
        _send("warn", message)

    @contextmanager
    def progress(self, description: str, total: int) -> Iterator[Callable[[int], None]]:
        depth = self._open_bars
        self._open_bars += 1
        _send("open", description, total)
        try:
            yield lambda count: _send("advance", depth, count)
        finally:
            self._open_bars -= 1
            _send("close")


def main(request: Path) -> None:
    try:
        asked = json.loads(request.read_bytes())
        result = resolve_name(asked["call"])(**asked["arguments"], reporter=_Relay())
    except ProcessLostError as error:  # Logged, and shown only if no process names a cause.
        sys.exit(str(error))
    except (ClefkitError, OSError) as error:
        _send("error", type(error).__name__, str(error))
        sys.exit(1)
    except Exception:  # Sent as an event, as torchrun's long log would hide it.
        _send("error", ClefkitError.__name__, f"A process failed:\n{traceback.format_exc()}")
        sys.exit(1)
    if is_main_process():
        request.with_suffix(".result").write_text(json.dumps(result))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
