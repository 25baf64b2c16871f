"""One process fails, and no torchrun stops the other. `support.failing_processes` has the cases."""

import json
import os
import signal
import sys
from contextlib import chdir
from pathlib import Path

import pytest

from support import TESTS, python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="It forks after importing torch.")

SHOWN_BY_THE_OTHER = {
    "1-error-waits": "Process 1 failed: the cause.",
    "0-error-works": "Process 0 failed: the cause.",
    "0-bug-waits": "Process 0 failed: KeyError: 'the cause'.",
    "1-exit-works": "Process 1 failed: SystemExit",
    "1-caught-waits": "Process 1 failed: the cause.",
    "1-finally-waits": "Process 1 failed: the cause.",
    "1-error-ends": "Process 1 failed: the cause.",
    "1-outside-waits": "has stopped",
}


@pytest.fixture(scope="module")
def ended(tmp_path_factory):
    """Return the folder with the processes' output, and each case's exit codes."""
    cases = [*SHOWN_BY_THE_OTHER, "1-killed-saves", "1-between-works", "0-all-fail"]
    cases += ["0-printed-works"]
    path = os.pathsep.join([str(TESTS), os.environ.get("PYTHONPATH", "")])
    environment = {"PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    with chdir(tmp_path_factory.mktemp("failing")):
        result = python("-m", "support.failing_processes", *cases, **environment)
        assert result.returncode == 0, result.stderr
        return Path.cwd(), json.loads(result.stdout)


@pytest.mark.parametrize("case", SHOWN_BY_THE_OTHER)
def test_a_failure_ends_both_processes_and_the_other_names_it(ended, case):
    folder, codes = ended
    assert codes[case] == [1, 1]
    assert SHOWN_BY_THE_OTHER[case] in (folder / f"{case}.{1 - int(case[0])}").read_text()


def test_a_killed_process_ends_the_other_once_that_has_saved(ended):
    folder, codes = ended
    assert codes["1-killed-saves"] == [1, -signal.SIGKILL]
    assert "Process 1 has stopped" in (folder / "1-killed-saves.0").read_text()
    assert (folder / "saved").exists()


def test_a_script_that_ends_early_in_one_process_ends_the_others_next_command(ended):
    folder, codes = ended
    assert codes["1-between-works"] == [1, 0]
    assert "has stopped" in (folder / "1-between-works.0").read_text()


def test_a_script_goes_on_after_an_error_that_all_processes_had(ended):
    folder, codes = ended
    assert codes["0-all-fail"] == [0, 0]
    assert "[0, 1]" in (folder / "0-all-fail.1").read_text()


def test_an_error_that_a_library_only_printed_is_no_failure(ended):
    assert ended[1]["0-printed-works"] == [0, 0]
