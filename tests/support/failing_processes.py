"""Makes one of two processes fail, in several ways at once. Usage: failing_processes.py CASE...

A case is `RANK-FAULT-OTHER`: who fails, how, and what the other does meanwhile. No torchrun stops
the survivor, as on another machine. The processes are forks, so that torch is imported once. Each
writes its output to CASE.RANK, and the exit codes are printed as JSON.
"""

import atexit
import ctypes
import json
import os
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import torch.distributed.nn  # noqa: F401
from torch import distributed

from clefkit.api import ClefkitError
from clefkit.distributed.group import finishing_first
from clefkit.distributed.torchrun import join_group

PATIENCE = 60  # A process that still lives then ends by SIGALRM.


def destroy_as_nccl_does(group=None, destroy=distributed.destroy_process_group):
    """NCCL's shutdown waits for the other process, and at best until that has ended."""
    while group is None and not Path(f"{os.environ['CASE']}.ended").exists():
        time.sleep(0.1)
    destroy(group)


def fail(fault):
    match fault:
        case "error" | "caught" | "finally":
            raise ClefkitError("the cause")
        case "bug":
            raise KeyError("the cause")
        case "exit":
            sys.exit(0)
        case "killed":
            signal.raise_signal(signal.SIGKILL)


def go_on(other, group):
    if other == "waits":
        group.barrier()
    if other == "saves":
        with finishing_first():
            time.sleep(4)
            Path("saved").touch()
    if other != "ends":
        threading.Event().wait()


def script(failing, fault, other):
    rank = int(os.environ["RANK"])
    if fault == "all":  # A script may catch an error that all processes have, and go on.
        with suppress(ClefkitError), join_group(None):
            raise ClefkitError("in all")
        with join_group(None) as (group, _):
            sys.stderr.write(f"{group.all_gather(rank)}\n")
        return
    if fault == "printed":  # As numpy does, when an optional package was built for another version.
        with join_group(None):
            ctypes.pythonapi.PyRun_SimpleString(b"raise ImportError")
        return
    distributed.destroy_process_group = destroy_as_nccl_does
    with join_group(None):
        pass
    if fault == "between" and rank == failing:
        return
    if fault == "outside" and rank == failing:
        fail("bug")
    try:
        with join_group(None) as (group, _):
            fail(fault) if rank == failing else go_on(other, group)
    except ClefkitError:
        if rank == failing and fault == "finally":
            threading.Event().wait()  # As in the script's own `destroy_process_group`.
        if rank != failing or fault != "caught":
            raise


def start(case, rank, port):
    if pid := os.fork():
        return pid
    signal.alarm(PATIENCE)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    os.dup2(os.open(f"{case}.{rank}", os.O_WRONLY | os.O_CREAT), 2)
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    os.environ["CASE"] = case
    failing, fault, other = case.split("-")
    atexit.register(os._exit, 0)  # It runs last, and saves the time of unloading torch.
    script(int(failing), fault, other)
    sys.exit()


def main(cases):
    probes = [socket.create_server(("127.0.0.1", 0)) for _ in cases]
    ports = [str(probe.getsockname()[1]) for probe in probes]
    for probe in probes:
        probe.close()
    started = {
        case: [start(case, rank, port) for rank in (0, 1)]
        for case, port in zip(cases, ports, strict=True)
    }
    codes = {}
    for _ in range(2 * len(cases)):
        pid, status = os.wait()
        codes[pid] = os.waitstatus_to_exitcode(status)
        Path(f"{next(case for case in cases if pid in started[case])}.ended").touch()
    json.dump({case: [codes[pid] for pid in started[case]] for case in cases}, sys.stdout)


if __name__ == "__main__":
    main(sys.argv[1:])
