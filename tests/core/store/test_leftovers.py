"""What a killed command left is removed by the next one, and nothing else is."""

import multiprocessing
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import pytest

import clefkit
from stored.record import write_data
from support import build, write

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="It forks.")


@pytest.fixture(autouse=True)
def _own_temporary_folder(tmp_path, monkeypatch):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))


@pytest.fixture
def run(toys):
    return build(write_data(Path("data")), "nearest", name="a")


def names(folder):
    return {path.name for path in Path(folder).iterdir()}


def until(place, number, command):
    """Run a command in another process, which gets a signal after its call of `place`."""

    def work():
        module, name = place.rsplit(".", 1)
        original = getattr(sys.modules[module], name)

        def then_signal(*arguments, **options):
            result = original(*arguments, **options)
            os.kill(os.getpid(), number)
            return result

        setattr(sys.modules[module], name, then_signal)
        command()

    __import__(place.rpartition(".")[0])
    process = multiprocessing.get_context("fork").Process(target=work)
    process.start()
    os.waitid(os.P_PID, process.pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT)
    return process


def test_the_next_export_removes_a_killed_ones_file_but_not_a_live_ones_nor_a_users(run):
    users = {".a.zip.0123abcd.partial", ".clefkit-notes.tmp", ".clefkit-abcd1234.tmp"}
    for name in users:
        write(f"out/{name}/files/notes", "mine")
    place = "clefkit.sharing.exporting._write"
    live = until(place, signal.SIGSTOP, lambda: clefkit.export_run(run, "out/live.zip"))
    try:
        before = names("out")
        until(place, signal.SIGKILL, lambda: clefkit.export_run(run, "out/a.zip")).join()
        assert len(names("out")) == len(before) + 1
        clefkit.export_run(run, "out/b.zip")
        assert names("out") == before | {"b.zip"}
    finally:
        os.kill(live.pid, signal.SIGCONT)
        live.join()
    assert names("out") == users | {"b.zip", "live.zip"}


def test_the_next_command_removes_the_copies_of_a_killed_explanation(run, cli):
    def explain():
        clefkit.explain(run, [next(Path("data/test").iterdir())], out="page.html")

    until("clefkit.analysis.explaining.occlusion.ImageFile", signal.SIGKILL, explain).join()
    assert list(Path("tmp").rglob("*.png"))
    shutil.copytree("tmp", "left")
    for command in ("run predict a --split valid --out a.csv", "run clean --yes"):
        shutil.copytree("left", "tmp", dirs_exist_ok=True)
        assert cli(*command.split()).code == 0
        assert not names("tmp")


def test_a_killed_sample_leaves_its_folder_usable(monkeypatch):
    monkeypatch.setattr("clefkit.data.sample._write_images", lambda folder: write(folder / "a", ""))
    place = "clefkit.data.sample._write_images"
    until(place, signal.SIGKILL, lambda: clefkit.write_sample("sample")).join()
    assert names("sample")
    clefkit.write_sample("sample")
    assert not list(Path("sample").glob(".*"))
