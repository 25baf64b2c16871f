"""Models that an earlier release fitted still load, predict the same, and are not fitted again.

A failure here means that users' runs would break: restore the name or the layout of what is
stored, or read the old one too. Do not record these runs again.
"""

import shutil
import socket
from functools import wraps
from pathlib import Path

import numpy as np
import pytest
import torch

import clefkit
from stored.weights_data import cached_scores, write_data
from support import TESTS, rows

RUNS = sorted(path.parent for path in TESTS.glob("stored/weights-*/runs/*/manifest.json"))


@pytest.fixture(params=RUNS, ids=lambda path: f"{path.parents[1].name}/{path.name}")
def run(request, monkeypatch):
    shutil.copytree(request.param.parents[1], Path.cwd(), dirs_exist_ok=True)
    write_data(Path("data"))
    # The runs were recorded on a CPU, and a GPU computes with fewer digits.
    for gpu in (torch.cuda, torch.backends.mps):
        # When it is first imported, torch's compiler looks for `__wrapped__` on these.
        monkeypatch.setattr(gpu, "is_available", wraps(gpu.is_available)(lambda: False))
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("It went online."))
    return clefkit.open_run(request.param.name)


def fitted_models():
    return {step.name for step in Path("runs/.cache/fit").iterdir() if step.is_dir()}


def test_a_stored_run_scores_and_predicts_from_its_own_weights(run, reporter):
    assert clefkit.score(run.folder, metrics=list(run.scores.scores)).scores == run.scores.scores
    shutil.rmtree("models")
    shutil.rmtree("runs/.cache/predict")  # Else the drafts of a later stage could be reused.
    clefkit.predict(run, "data/test", out="again.csv", reporter=reporter)
    assert Path("again.csv").read_bytes() == (run.folder / "submission.csv").read_bytes()
    assert len(set(rows("again.csv").values())) > 2
    if run.manifest.task == "concepts":
        # Labels are too coarse to show the loss of a small tensor, such as GeM's power.
        stored = np.load(f"scores/{run.folder.name}.npy")
        np.testing.assert_allclose(cached_scores("runs"), stored, rtol=0, atol=1e-4)
    assert reporter.warnings == []  # Such as that the plugin's code has changed.


def test_a_stored_recipe_finds_its_fitted_models(run):
    before = fitted_models()
    again = clefkit.build_run(clefkit.Recipe.load(run.folder), name=run.folder.name)
    assert fitted_models() == before
    for old, new in zip(run.manifest.stages, again.manifest.stages, strict=True):
        assert new.fit_id == old.fit_id
    # Release 0.1.0 had no concept_f1.
    scores = {name: value for name, value in again.scores.scores.items() if name != "concept_f1"}
    assert scores == run.scores.scores
