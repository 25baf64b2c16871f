"""Whatever a command writes, a full disk is named with the remedy."""

import builtins
import errno
import io
import os
import subprocess
import sys
from pathlib import Path

import pytest

import clefkit
from clefkit.api import ClefkitError
from support import build, write

pytestmark = pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")


@pytest.fixture
def fill(monkeypatch):
    """From the call on, files open as usual, and writing to them fails as on a full disk."""
    real = io.open

    def full(file, mode="r", *arguments, **options):
        opened = real(file, mode, *arguments, **options)
        if (
            set(mode) & set("wax")
            and not isinstance(file, int)
            and here in Path(file).resolve().parents
        ):
            with real("/dev/full", "wb") as device:
                os.dup2(device.fileno(), opened.fileno())
        return opened

    def fill():
        monkeypatch.setattr(io, "open", full)
        monkeypatch.setattr(builtins, "open", full)

    here = Path.cwd()
    return fill


@pytest.mark.parametrize(
    ("command", "path"),
    [
        ("validate runs/a/submission.csv --fix fixed.zip", "fixed.zip"),
        ("run record a --submission-id 7", "runs/a/submissions.json"),
        ("data sample phantoms", "phantoms"),
        ("data merge {data} --out merged", "merged"),
        ("plugins new shiny --kind tagger", "shiny"),
        ("score a --per-image each.csv", "each.csv"),
        ("report a --out page.html", "page.html"),
        ("run predict a {data}/test --out out.csv", "runs"),
        ("data check {data} --runs other", "other"),
    ],
)
def test_the_path_and_the_remedy_are_named(command, path, sample, cli, fill):
    run = build(sample, "frequent", name="a")
    fill()
    result = cli(*(word.format(data=sample) for word in command.split()), "--json")
    assert result.code == 1
    disk, remedy = result.json["error"].split(". ", 1)
    assert (disk.startswith("No space is left on the disk of "), path in disk) == (True, True)
    assert remedy.startswith("Free some")
    assert not list(Path().rglob("*.partial")) + list(Path().rglob(".clefkit-*"))
    assert clefkit.open_run("a") == run


def test_an_earlier_output_stays_whole(sample, fill):
    run = build(sample, "frequent")
    clefkit.validate(run.upload, fix="fixed.csv")
    before = Path("fixed.csv").read_bytes()
    fill()
    with pytest.raises(ClefkitError, match=r"disk of .*fixed\.csv"):
        clefkit.validate(run.upload, fix="fixed.csv")
    assert Path("fixed.csv").read_bytes() == before


@pytest.mark.parametrize(
    ("error", "disk"),
    [
        (OSError(errno.EDQUOT, "Quota dépassé", "a.csv"), "the disk of a.csv"),
        (OSError(errno.ENOSPC, "No space", "from.jpg", None, "to.jpg"), "the disk of to.jpg"),
        (RuntimeError("I/O error: No space left on device"), "a disk that this command writes to"),
    ],
)
def test_a_writer_that_does_not_explain_is_covered_too(error, disk, cli, monkeypatch):
    def fail(*arguments, **options):
        raise error

    monkeypatch.setattr(clefkit, "clean_runs", fail)
    result = cli("run", "clean")
    assert (result.code, f"No space is left on {disk}. Free some" in result.err) == (1, True)


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_standard_output_on_a_full_disk(flags):
    write("run.csv", "ID,CUIs\na,C0040405\n")
    with Path("/dev/full").open("w") as device:
        command = [sys.executable, "-m", "clefkit", "validate", "run.csv", *flags]
        result = subprocess.run(command, stdout=device, stderr=subprocess.PIPE, text=True)
    (message,) = result.stderr.splitlines()
    assert (result.returncode, "standard output goes to. Free some" in message) == (1, True)
