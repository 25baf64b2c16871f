"""A plugin that calls `sys.exit()` fails its run."""

import io
import signal
import sys
from pathlib import Path

import pytest

import clefkit
from clefkit.api import ClefkitError
from stored.record import write_data
from support import build, write

PLUGINS = """
import argparse, signal, sys
import numpy as np
from clefkit.api import Captioner, Metric, ScoreEnsembler, Tagger

def leave(place, wanted):
    if place == wanted:
        sys.exit()

class Tags(Tagger):
    at: str = ""

    def prepare(self, context):
        leave("prepare", self.at)

    def models(self):
        leave("models", self.at)
        return []

    def fit(self, data, folder, context):
        leave("fit", self.at)
        if self.at == "argparse":
            argparse.ArgumentParser().parse_args(["run", "build"])
        if self.at == "signal":
            signal.raise_signal(signal.SIGTERM)
        np.save(folder / "row.npy", np.ones(len(data.concepts)))

    def score(self, images, folder, context):
        leave("score", self.at)
        yield from [np.load(folder / "row.npy")] * len(images)

class Says(Captioner):
    def fit(self, data, folder, context): ...

    def caption(self, images, folder, context):
        sys.exit(0)

class Merges(ScoreEnsembler):
    def merge(self, members, folder, context):
        sys.exit(0)

class Measures(Metric):
    task = "concepts"

    def measure(self, evaluation, reporter):
        sys.exit(0)
"""


@pytest.fixture(autouse=True)
def _project():
    write_data(Path("data"))
    write("mine.py", PLUGINS)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--tagger ./mine.py:Tags:at=fit", "called sys.exit() in leave (mine.py, line 8)"),
        ("--tagger ./mine.py:Tags:at=prepare", "sys.exit()"),
        ("--tagger ./mine.py:Tags:at=models", "sys.exit()"),
        ("--tagger ./mine.py:Tags:at=score", "sys.exit()"),
        ("--tagger ./mine.py:Tags:at=argparse", "argparse read clefkit's command line"),
        ("--captioner ./mine.py:Says", "sys.exit(0) in caption"),
        ("--tagger frequent --ensemble ./mine.py:Merges", "sys.exit(0) in merge"),
        ("--tagger ./script.py", "it called sys.exit(0) in <module> (script.py, line 2)"),
    ],
)
def test_the_build_fails_and_says_where(cli, flags, message):
    write("script.py", "import sys\nsys.exit(0)")
    result = cli("run", "build", "--data", "data", *flags.split())
    assert (result.code, message in result.err) == (1, True)
    assert not clefkit.list_runs()


def test_the_place_is_the_plugins_when_a_library_wraps_the_exit(monkeypatch):
    def noting_the_code(code=None):
        raise SystemExit(code)

    monkeypatch.setattr(sys, "exit", noting_the_code)
    with pytest.raises(ClefkitError, match=r"in leave \(mine.py, line 8\)"):
        build("data", "./mine.py:Tags:at=fit")


def test_the_place_is_the_plugins_when_it_calls_the_builtin_exit(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO())  # `exit()` closes it.
    write("script.py", "exit(3)")
    with pytest.raises(ClefkitError, match=r"sys.exit\(3\) in <module> \(script.py, line 1\)"):
        build("data", "./script.py")


def test_a_metric_fails_the_scoring():
    run = build("data", "frequent")
    with pytest.raises(ClefkitError, match=r"sys\.exit\(0\) in measure"):
        clefkit.score(run.folder, metrics=["./mine.py:Measures"])


def test_a_sweep_goes_on():
    recipe = clefkit.Recipe(data="data", taggers=["./mine.py:Tags"])
    failed, finished = clefkit.build_sweep(recipe, name="s", grid={"at": ["fit", "no"]}).runs
    assert "sys.exit()" in failed.error
    assert finished.run.upload


def test_the_programs_own_signal_handler_still_exits():
    before = signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    try:
        with pytest.raises(SystemExit, match="143"):
            build("data", "./mine.py:Tags:at=signal")
    finally:
        signal.signal(signal.SIGTERM, before)
