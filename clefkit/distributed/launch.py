"""`--devices N`: runs a function under torchrun, and relays its processes' output.

torchrun runs this module in each process, which writes its events to standard output.
"""

import json
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import IO, Any

from clefkit.api import Reporter, TemporaryFolder
from clefkit.api.limits import DEVICES
from clefkit.distributed import events
from clefkit.distributed.torchrun import check_devices, is_main_process, started_by_torchrun
from clefkit.errors import ClefkitError, UsageError

_LINES_OF_TORCHRUN, _LINES_OF_A_PROCESS = 20, 10


def usable_cores() -> int:
    """Count the cores that this process may use: a scheduler may grant only some."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def needs_launch(devices: int) -> bool:
    """Check the number of devices, and say whether this process must start others for them."""
    DEVICES.check(devices)
    if devices > 1 and started_by_torchrun():
        raise UsageError("Under torchrun, leave --devices out: torchrun sets the processes.")
    return devices > 1


def launch(
    devices: int, function: Callable[..., Any], arguments: Mapping[str, Any], reporter: Reporter
) -> Any:
    """Call a module's function in each process. Its arguments and result travel as JSON."""
    check_devices(devices)
    threads = max(1, usable_cores() // devices)
    defaults = {
        "OMP_NUM_THREADS": str(threads),
        "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(events.SECONDS_TO_SAVE),
    }
    if not any(Path(entry).resolve() == Path.cwd().resolve() for entry in sys.path):
        # `python -m` would import from the working directory, which may be a data folder.
        defaults["PYTHONSAFEPATH"] = "1"
    with TemporaryFolder() as folder, Path(folder, "log").open("wb") as log:
        request = Path(folder, "request.json")
        request.write_text(events.request(function, arguments))
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", str(devices)]
        # On loopback, as a host's own name often does not resolve in a container.
        rendezvous = [
            "--rdzv-backend=c10d",
            "--rdzv-endpoint=127.0.0.1:0",
            "--local-addr=127.0.0.1",
        ]
        own_error_logs = [f"--log-dir={folder}", "--redirects=2"]
        command = [*torchrun, *rendezvous, *own_error_logs, "-m", __name__, str(request)]
        code, faults = _run(command, {**defaults, **os.environ}, log, reporter)
        if not code:
            return json.loads(request.with_suffix(".result").read_bytes())
        if faults:
            raise events.error_of(*faults[0][1:])
        raise ClefkitError(f"One of the {devices} processes failed. {_log_endings(Path(log.name))}")


def _run(
    command: list[str], environment: dict[str, str], log: IO[bytes], reporter: Reporter
) -> tuple[int, list[list[str]]]:
    """Run torchrun, and return its exit code and its processes' errors."""
    readable, writable = os.pipe()
    with (
        os.fdopen(readable, encoding="utf-8", errors="replace") as output,
        os.fdopen(writable, "wb", buffering=0) as pipe,
        # In a session of its own, so that Ctrl-C reaches it once, through this process.
        subprocess.Popen(
            command, stdout=pipe, stderr=log, env=environment, start_new_session=True
        ) as torchrun,
    ):

        def mark_end() -> None:
            # A program that a failed process had started may hold the pipe open for good.
            torchrun.wait()
            with suppress(OSError, ValueError):  # A second Ctrl-C has closed it.
                pipe.write(f"\n{events.END}".encode())

        threading.Thread(target=mark_end, daemon=True).start()
        lines = takewhile(events.END.__ne__, output)
        try:
            faults = events.relay(lines, reporter)
        except BaseException:
            torchrun.terminate()
            for _ in lines:  # Processes that block on a full pipe could not save.
                pass
            raise
    return torchrun.returncode, faults


def _log_endings(log: Path) -> str:
    """Return the last lines of torchrun's log and of each process's own log."""
    parts = [f"torchrun said:\n{_tail(log, _LINES_OF_TORCHRUN)}"]
    for file in sorted(log.parent.rglob("stderr.log")):
        if said := _tail(file, _LINES_OF_A_PROCESS):
            parts.append(f"Process {file.parent.name} last wrote:\n{said}")
    return "\n".join(parts)


def _tail(file: Path, lines: int) -> str:
    return "\n".join(file.read_text("utf-8", errors="replace").strip().splitlines()[-lines:])


def _work(request: Path) -> None:
    """Make the call that `launch` asks for, in one of torchrun's processes."""
    with events.sending_errors():
        result = events.answer(request.read_bytes())
        if is_main_process():
            request.with_suffix(".result").write_text(json.dumps(result))
        return
    sys.exit(1)


if __name__ == "__main__":
    _work(Path(sys.argv[1]))
