"""What users stored with an earlier release opens whole, and predicts the same bytes.

A failure here means that users' runs would break: read the old layout too, or pin the old default
in a migration. Do not record these runs again. A stored recipe must build, but may train again.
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
from support.exports import copy_stored

FIRST, SECOND = "weights-0.1.0", "release-77f6d07"
RUNS = [
    (release, manifest.parent.name)
    for release in (FIRST, SECOND)
    for manifest in sorted(TESTS.glob(f"stored/{release}/runs/*/manifest.json"))
]
CHEAP = [(FIRST, "knn"), (FIRST, "retrieval"), (SECOND, "own-script"), (SECOND, "mean")]
CHEAP += [(SECOND, "nested-final")]


@pytest.fixture(autouse=True)
def _data_and_an_offline_cpu(monkeypatch):
    write_data(Path("data"))
    # The runs were recorded on a CPU, and a GPU computes with fewer digits.
    for gpu in (torch.cuda, torch.backends.mps):
        # When it is first imported, torch's compiler looks for `__wrapped__` on these.
        monkeypatch.setattr(gpu, "is_available", wraps(gpu.is_available)(lambda: False))
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("It went online."))


def open_stored(release, name):
    copy_stored(release)
    clefkit.trust_run(name)
    return clefkit.open_run(name)


def assert_predicts_as_stored(release, name, reporter):
    stored = TESTS / "stored" / release
    clefkit.predict(name, "data/test", out="again.csv", reporter=reporter)
    submission = stored / "runs" / name / "submission.csv"
    assert Path("again.csv").read_bytes() == submission.read_bytes()
    assert len(set(rows("again.csv").values())) > 2
    # Labels are too coarse to show the loss of a small tensor, such as GeM's power.
    if (scores := stored / "scores" / f"{name}.npy").exists():
        again = clefkit.predict_scores(name, "data/test").scores
        np.testing.assert_allclose(again, np.load(scores), rtol=0, atol=1e-4)
    assert not [warning for warning in reporter.warnings if "changed" in warning]


@pytest.mark.parametrize(("release", "name"), RUNS)
def test_a_stored_run_opens_whole_and_predicts_from_its_own_weights(release, name, reporter):
    run = open_stored(release, name)
    assert clefkit.describe_run(name)
    preview = clefkit.preview_run(clefkit.Recipe.load(run.folder), name="again")
    assert preview.sizes["test"] == run.manifest.data.sizes["test"]
    if name != "nested-final":  # It has seen all of valid, so no image is left to score.
        assert clefkit.score(name, metrics=list(run.scores.scores)).scores == run.scores.scores
    shutil.rmtree("models")
    # Else the drafts of a later stage could be reused.
    shutil.rmtree("runs/.cache/predict", ignore_errors=True)
    for original in ("own.py", "script.py", "theirs.npz"):
        Path(original).unlink(missing_ok=True)
    assert_predicts_as_stored(release, name, reporter)


@pytest.mark.parametrize(("release", "name"), CHEAP)
def test_a_stored_recipe_builds(release, name):
    before = open_stored(release, name)
    after = clefkit.build_run(clefkit.Recipe.load(before.folder), name="again")
    assert [s.plugin for s in after.manifest.stages] == [s.plugin for s in before.manifest.stages]
    assert clefkit.validate(after.upload, ids="data").valid


@pytest.mark.parametrize("name", ["nested", "consensus"])
def test_a_stored_export_is_imported_and_predicts(name, reporter):
    clefkit.import_run(TESTS / "stored" / SECOND / "exports" / f"{name}.zip")
    clefkit.trust_run(name)
    assert_predicts_as_stored(SECOND, name, reporter)


def test_a_stored_sweep_opens_with_all_its_runs():
    copy_stored(SECOND)
    sweep = clefkit.open_sweep("sweep")
    assert not sweep.failures
    assert [point.options for point in sweep.points] == [{"dropout": 0.1}, {"dropout": 0.3}]
    assert [[one.seed for one in point.runs] for point in sweep.points] == [[0, 1], [0, 1]]
    assert all(len(point.finished) == 2 and point.tune for point in sweep.points)
