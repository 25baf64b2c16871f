"""A process that makes calls for `run auto`, and can be stopped in the middle of any code.

It lasts from call to call, as importing the model libraries takes seconds.
"""

import gc
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import IO, Any, Self

import psutil

from clefkit.api import Reporter
from clefkit.auto.budget import Budget, OverrunError
from clefkit.distributed import events
from clefkit.errors import ClefkitError

_SECONDS_BETWEEN_LOOKS = 0.1
_OBJECTS_BETWEEN_COLLECTIONS = 50_000
"""At Python's 700, a third of the time to import the model libraries goes to seeking garbage."""
_SPINS = "1000"
"""How many times a waiting thread of torch polls before it sleeps. At GNU OpenMP's 300,000, steps
take up to twice as long while another job has a core, and are no faster on an idle machine."""
_PARTIAL_DOWNLOAD = ".incomplete"
"""The hub's client keeps such a file open for as long as it downloads."""


class Worker:
    """Use it in a `with` block. It starts anew after a call that was stopped or that failed."""

    def __init__(self, budget: Budget, reporter: Reporter) -> None:
        self.budget, self._reporter = budget, reporter
        self._process: psutil.Popen | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        self._stop(events.SECONDS_TO_SAVE if error is KeyboardInterrupt else self.budget.to_save)

    def call(self, function: Callable[..., Any], arguments: Mapping[str, Any], keep: float) -> Any:
        """Call a module's function, and stop it once only `keep` seconds of the budget are left."""
        if self.budget.left <= keep:
            raise OverrunError
        process = self._process or self._start()
        with suppress(BrokenPipeError):  # It has died, which its output shows.
            process.stdin.write(f"{events.request(function, arguments)}\n".encode())
            process.stdin.flush()
        try:
            match events.relay(self._until_end(process, keep), self._reporter):
                case [["result", value]]:
                    return value
                case [["error", kind, message]]:
                    raise events.error_of(kind, message)
            raise ClefkitError(_cause_of_exit(process.wait()))
        except ClefkitError:
            self._stop(self.budget.to_save)  # An error can leave a GPU unusable for a process.
            raise

    def _start(self) -> psutil.Popen:
        self._process = process = psutil.Popen(
            [sys.executable, "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=_environment(),
            start_new_session=True,  # Ctrl-C then reaches it once, through this process.
        )
        self._lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        threading.Thread(target=_read, args=(process.stdout, self._lines), daemon=True).start()
        return process

    def _until_end(self, process: psutil.Popen, keep: float) -> Iterator[str]:
        budget, looked = self.budget, self.budget.clock()
        while True:
            if (now := budget.clock()) - looked >= _SECONDS_BETWEEN_LOOKS:
                budget.downloading += _is_downloading(process) * (now - looked)
                looked = now
            if budget.left <= keep:
                raise OverrunError
            try:
                line = self._lines.get(timeout=_SECONDS_BETWEEN_LOOKS).decode(errors="replace")
            except queue.Empty:
                # Not by the pipe's end, as a program that it had started may hold that open.
                if process.poll() is not None:
                    return
                continue
            if line == events.END:
                return
            yield line

    def _stop(self, patience: float) -> None:
        """End it and all that it has started. A training first saves a checkpoint."""
        if not (process := self._process):
            return
        self._process, family = None, _family(process)
        try:
            _signal(family, psutil.Process.terminate)
            psutil.wait_procs(family, timeout=patience)
        finally:
            _signal(family, psutil.Process.kill)
            _kill_group(process.pid)  # If it has died, its children are no longer its family.
            process.wait()  # Only then are its locks free.
            with suppress(BrokenPipeError):
                process.stdin.close()


def _environment() -> dict[str, str]:
    defaults = {} if "OMP_WAIT_POLICY" in os.environ else {"GOMP_SPINCOUNT": _SPINS}
    # It imports what this process would, and so nothing else from the working directory.
    path = os.pathsep.join(map(os.path.abspath, sys.path))
    return {**defaults, **os.environ, "PYTHONPATH": path, "PYTHONSAFEPATH": "1"}


def _family(process: psutil.Process) -> list[psutil.Process]:
    with suppress(psutil.Error):
        return [*process.children(recursive=True), process]
    return [process]


def _kill_group(leader: int) -> None:
    if sys.platform != "win32":
        with suppress(OSError):
            os.killpg(leader, signal.SIGKILL)


def _signal(processes: list[Any], send: Callable[[Any], None]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            send(process)


def _read(stream: IO[bytes], lines: queue.SimpleQueue[bytes]) -> None:
    with stream:
        for line in stream:
            lines.put(line)


def _is_downloading(process: psutil.Popen) -> bool:
    with suppress(psutil.Error, OSError):
        return any(file.path.endswith(_PARTIAL_DOWNLOAD) for file in process.open_files())
    return False


def _cause_of_exit(code: int | None) -> str:
    if code == -9:
        return "Its process was killed, as when the machine runs out of memory."
    return f"Its process ended with the code {code}."


def _serve() -> None:
    requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    stream = os.fdopen(os.dup(0), "rb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # A plugin's `input()` must not take a request.

    def listen() -> None:
        _read(stream, requests)
        # The command has been killed, so save and stop.
        _signal(_family(psutil.Process()), psutil.Process.terminate)
        time.sleep(events.SECONDS_TO_SAVE)
        _kill_group(os.getpid())

    threading.Thread(target=listen, daemon=True).start()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    while True:
        with events.sending_errors():
            events.send("result", events.answer(requests.get()))
        gc.collect()
        gc.freeze()  # What outlives a call is the libraries' own, and slows later collections.
        if torch := sys.modules.get("torch"):
            torch.cuda.empty_cache()  # The processes of `--devices` need the card's memory.
        sys.stdout.flush()
        os.write(sys.stdout.fileno(), f"\n{events.END}".encode())


if __name__ == "__main__":
    _serve()
