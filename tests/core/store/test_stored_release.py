"""What users stored with release 77f6d07 opens whole and predicts the same bytes.

A failure here means that users' runs would break: read the old layout too, or pin the old default
in `clefkit/store/migrations.py`. Do not record these runs again.
"""

import shutil
import socket
from functools import wraps
from pathlib import Path

import numpy as np
import pytest
import torch

import clefkit
from stored.weights_data import write_data
from support import TESTS, rows

STORED = TESTS / "stored" / "release-77f6d07"
RUNS = sorted(path.parent.name for path in STORED.glob("runs/*/manifest.json"))


@pytest.fixture(autouse=True)
def _offline_on_cpu(monkeypatch):
    for gpu in (torch.cuda, torch.backends.mps):
        monkeypatch.setattr(gpu, "is_available", wraps(gpu.is_available)(lambda: False))
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("It went online."))
    write_data(Path("data"))


@pytest.fixture
def stored():
    shutil.copytree(STORED, Path.cwd(), dirs_exist_ok=True)


def assert_predicts_as_stored(name):
    clefkit.trust_run(name)
    clefkit.predict(name, "data/test", out="again.csv")
    assert (
        Path("again.csv").read_bytes() == (STORED / "runs" / name / "submission.csv").read_bytes()
    )
    assert len(set(rows("again.csv").values())) > 2
    if (scores := STORED / "scores" / f"{name}.npy").exists():
        again = clefkit.predict_scores(name, "data/test").scores
        np.testing.assert_allclose(again, np.load(scores), rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", RUNS)
def test_a_stored_run_opens_scores_and_predicts(stored, name):
    run = clefkit.open_run(name)
    clefkit.trust_run(name)
    assert clefkit.describe_run(name)
    assert clefkit.preview_run(clefkit.Recipe.load(run.folder), name="again")
    assert clefkit.score(name, metrics=list(run.scores.scores)).scores == run.scores.scores
    shutil.rmtree("models")
    for file in ("own.py", "script.py", "theirs.npz"):
        Path(file).unlink()
    assert_predicts_as_stored(name)


@pytest.mark.parametrize("name", ["nested", "consensus"])
def test_a_stored_export_is_imported_and_predicts(name):
    clefkit.import_run(STORED / "exports" / f"{name}.zip")
    assert_predicts_as_stored(name)


def test_a_stored_sweep_opens_with_all_its_runs(stored):
    sweep = clefkit.open_sweep("sweep")
    assert not sweep.failures
    assert [point.options for point in sweep.points] == [{"dropout": 0.1}, {"dropout": 0.3}]
    assert [[one.seed for one in point.runs] for point in sweep.points] == [[0, 1], [0, 1]]
    assert all(len(point.finished) == 2 and point.tune for point in sweep.points)
