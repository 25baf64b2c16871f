"""One of the processes that `--devices N` starts. Its standard output goes to the launcher."""

import json
import os
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from clefkit.api import Reporter
from clefkit.errors import ClefkitError
from clefkit.pipeline.build import build_run
from clefkit.pipeline.launch import EVENT
from clefkit.pipeline.prediction import predict
from clefkit.pipeline.recipe import Recipe
from clefkit.pipeline.teamwork import is_leader
from clefkit.store.team import TeammateStoppedError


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


def _answer(call: str, arguments: dict[str, Any]) -> object:
    if call == "predict":
        return predict(**arguments, reporter=_Relay())
    recipe = Recipe.model_validate(arguments.pop("recipe"))
    return str(build_run(recipe, **arguments, reporter=_Relay()).folder)


def main(request: Path) -> None:
    try:
        result = _answer(**json.loads(request.read_bytes()))
    except TeammateStoppedError as error:  # To the log, which is shown if no process has a cause.
        sys.exit(str(error))
    except (ClefkitError, OSError) as error:
        _send("error", type(error).__name__, str(error))
        sys.exit(1)
    except Exception:  # In the log, torchrun's own long report would bury it.
        _send("error", ClefkitError.__name__, f"A process failed:\n{traceback.format_exc()}")
        sys.exit(1)
    if is_leader():
        request.with_suffix(".result").write_text(json.dumps(result))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
