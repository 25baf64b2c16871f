"""Runs the tests of the pretend cards in a second pytest process, and passes on its reports.

Each pytest process, or xdist worker, starts it once, at the first such test. To debug a test,
run it in that process directly: `pytest --pretend-here --pdb TEST`.
"""

import gc
import os
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path

import pytest
from _pytest.runner import runtestprotocol

from support.cards import is_on_pretend_card

# Variables that would hide a use of the hub, or make the second process pass for the first.
_DROPPED = ("HF_", "USE_HUB_KERNELS", "TRANSFORMERS_OFFLINE", "ACCELERATE_", "PYTEST_")


def pytest_addoption(parser):
    parser.addoption("--pretend-here", action="store_true", help="patch torch in this process")
    parser.addoption("--tests-from", type=int, help="internal: the pipe that names each test")


def pytest_configure(config):
    if not config.getoption("pretend_here"):
        config.pluginmanager.register(_Sender(config))
        return
    from support import pretend_cuda

    pretend_cuda.install()
    if (pipe := config.getoption("tests_from")) is not None:
        config.pluginmanager.register(_Receiver(Connection(pipe)))


class _Receiver:
    def __init__(self, pipe):
        self._pipe = pipe

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session):
        config, items = session.config, {item.nodeid: item for item in session.items}
        serialise = config.hook.pytest_report_to_serializable
        while name := self._pipe.recv():
            gc.freeze()  # The collection after each test then skips all that was imported.
            # With the session as the next item, its fixtures last.
            reports = runtestprotocol(items[name], log=False, nextitem=session)
            self._pipe.send([serialise(config=config, report=one) for one in reports])
        return True


class _Sender:
    def __init__(self, config):
        self._config = config
        self._resources = ExitStack()
        self._pipe = None

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item, nextitem):
        if not is_on_pretend_card(item):
            return None
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        for report in self._run(item):
            item.ihook.pytest_runtest_logreport(report=report)
        # The test before this one left up the fixtures that the two have in common.
        item.session._setupstate.teardown_exact(nextitem)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True

    def pytest_unconfigure(self):
        self._stop()

    def _run(self, item):
        if self._pipe is None:
            self._start({str(one.path) for one in item.session.items if is_on_pretend_card(one)})
        try:
            self._pipe.send(item.nodeid)
            reports = self._pipe.recv()
        except (EOFError, OSError):
            message = f"The pretend card's process ended:\n{self._log.read_text()[-6000:]}"
            self._stop()
            return [pytest.TestReport(item.nodeid, item.location, {}, "failed", message, "call")]
        restore = self._config.hook.pytest_report_from_serializable
        return [restore(config=self._config, data=one) for one in reports]

    def _start(self, files):
        keep = self._resources.enter_context
        folder = Path(keep(tempfile.TemporaryDirectory(prefix="clefkit-card-")))
        # The hub is an empty cache, and a port of our own on which nothing listens.
        hub = keep(socket.socket())
        hub.bind(("127.0.0.1", 0))
        environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(_DROPPED) and not name.lower().endswith("_proxy")
        }
        environment |= {
            "CUDA_VISIBLE_DEVICES": "",
            "HF_HOME": str(folder / "hub"),
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.getsockname()[1]}",
        }
        self._pipe, theirs = map(keep, Pipe())
        self._log = folder / "output"
        command = [sys.executable, "-m", "pytest", *sorted(files), "--pretend-here"]
        command += [f"--tests-from={theirs.fileno()}", f"--basetemp={folder / 'tests'}"]
        command += [f"--tb={self._config.getoption('tbstyle')}", "-p", "no:cacheprovider"]
        with theirs, self._log.open("w") as log:
            process = subprocess.Popen(
                command,
                cwd=self._config.rootpath,
                env=environment,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
            )
        keep(process)
        self._resources.callback(process.kill)

    def _stop(self):
        self._resources.close()
        self._pipe = None
