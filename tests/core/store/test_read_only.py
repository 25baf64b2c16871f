"""Whatever a command writes, a folder that it may not write to is named with the remedy."""

import ctypes
import errno
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import clefkit
from clefkit.api import ClefkitError
from stored.record import write_data
from support import build, write

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="It drops Linux's capabilities.")


def as_a_user(work):
    """Call `work` in a thread that, even as root, must obey the files' permissions."""

    def drop_capabilities():
        header, nothing = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
        assert ctypes.CDLL(None).capset(header, nothing) == 0

    with ThreadPoolExecutor(1, initializer=drop_capabilities) as pool:
        return pool.submit(work).result()


@pytest.fixture
def lock():
    """Build and export a run, and return a function that makes a folder read-only."""
    clefkit.export_run(build(write_data(Path("data")), "frequent", name="a"), "a.zip")
    Path("locked").mkdir()
    paths = []

    def lock(folder):
        paths.extend([Path(folder), *Path(folder).rglob("*")])
        for path in paths:
            path.chmod(path.stat().st_mode & ~0o222)

    yield lock
    for path in paths:
        path.chmod(path.stat().st_mode | 0o200)


def assert_refused(cli, command, folder):
    result = as_a_user(lambda: cli(*command.split()))
    assert result.code == 1, command
    assert f"Error: {Path(folder).absolute()} cannot be written to" in result.err, command
    assert "Make it writable" in result.err
    return result.err


def test_a_read_only_runs_folder_is_named(cli, lock):
    lock("runs")
    for command in [
        "run clean --yes",
        "run import a.zip --name b",
        "run sweep --data data --tagger frequent --name s --seeds 2",
        "run build --data data --tagger frequent --name b",
        "run build --data data --tagger frequent --name b --refit",
    ]:
        assert "--runs" in assert_refused(cli, command, "runs")
    assert_refused(cli, "run record a --submission-id 7", "runs/a")
    with pytest.raises(ClefkitError, match="runs cannot be written to"):
        as_a_user(clefkit.clean_runs)
    for command in [
        "run predict a --split valid --scores a.npz",
        "run export a --out b.zip",
        "run list",
        "score a",
        "report a --out a.html",
    ]:
        assert as_a_user(lambda command=command: cli(*command.split())).code == 0, command


def test_a_read_only_folder_for_an_output_is_named_before_the_work(cli, lock):
    lock("locked")
    scored = set(Path("runs/.cache/score").iterdir())
    for command in [
        "run predict a data/train --scores locked/a.npz",
        "run predict a data/train --out locked/new/a.csv",
        "run export a --out locked/a.zip",
        "run import a.zip --runs locked/runs",
        "score a --per-image locked/each.csv",
        "validate runs/a/submission.csv --fix locked/fixed.zip",
        "report a --out locked/page.html",
        "data sample locked/sample",
        "data split data --out locked/ids",
        "data merge data --out locked/merged",
        "plugins new shiny --kind tagger --out locked/shiny",
    ]:
        assert_refused(cli, command, "locked")
    assert set(Path("runs/.cache/score").iterdir()) == scored


def test_a_read_only_disk_is_named(cli, lock, monkeypatch):
    def refuse(path, *_, **__):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS), str(path))

    monkeypatch.setattr(os, "mkdir", refuse)
    assert "Read-only file system" in assert_refused(cli, "data sample locked/sample", "locked")


def test_a_file_that_cannot_be_read_is_not_called_read_only(cli):
    write("gold.csv", "ID,CUIs\na,C0000001\n").chmod(0)
    result = as_a_user(lambda: cli("validate", "gold.csv"))
    assert (result.code, "gold.csv" in result.err, "written" in result.err) == (2, True, False)
