"""`make gpu` says truly what passed, what failed, and what did not run."""

import time
from importlib import import_module

import pytest

from support import REPOSITORY, python, write

CHECKS = """
import os
import pytest

pytestmark = pytest.mark.gpu

@pytest.fixture
def leaks():
    yield
    raise AssertionError

def test_it_works(): pass

@pytest.mark.parametrize("case", ["real-good", "real-bad"])
def test_a_case_fails(case): assert case == "real-good"

def test_cleaning_up_fails(leaks): pass

def test_it_needs_more(): pytest.skip("one | two")

def test_the_process_dies(): os._exit(7)

def test_a_later_one(): pass
"""
OPTION = "def pytest_addoption(parser): parser.addoption('--real-card', action='store_true')"


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.syspath_prepend(REPOSITORY / "benchmarks")
    return import_module("gpu")


def test_the_table_has_a_row_for_each_check_even_after_a_crash(gpu):
    write("checks/conftest.py", OPTION)
    checks = write("checks/test_checks.py", CHECKS).parent
    assert gpu.table(gpu.check_rows(checks, time.monotonic() + 600)).splitlines()[2:] == [
        "| It works | pass |  |",
        "| A case fails | FAIL | 1 of 2 cases pass; bad |",
        "| Cleaning up fails | FAIL |  |",
        r"| It needs more | skipped | one \| two |",
        "| The process dies | FAIL | unfinished |",
        "| A later one | skipped | not reached |",
        "| All checks ran | FAIL | the process ended with code 7; see above |",
    ]


def test_checks_that_run_out_of_time_do_not_pass(gpu, tmp_path):
    assert gpu.check_rows(tmp_path, deadline=0) == [("All checks ran", "FAIL", gpu.NO_TIME)]


def test_without_cuda_it_fails_and_says_why():
    result = python(REPOSITORY / "benchmarks" / "gpu.py", CUDA_VISIBLE_DEVICES="")
    assert (result.returncode, result.stdout) == (1, "")
    assert "needs a CUDA card" in result.stderr
