"""Freeing the cache, a full disk, and damaged steps."""

import errno
import os
import shutil
from pathlib import Path

import pytest

import clefkit
from clefkit.api import ClefkitError
from clefkit.store.cleaning import Journal
from clefkit.store.steps import StepCache
from support import build, toy_plugins, write

pytestmark = pytest.mark.usefixtures("toys")


def size_of(folder):
    return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())


def interrupt(sample, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(toy_plugins, "INTERRUPTED_SEEDS", {1})
        with pytest.raises(KeyboardInterrupt):
            build(sample, "nearest", ensemble="union")


def test_clean_frees_what_it_announced_and_keeps_what_runs_need(sample, cli, toys):
    kept = build(sample, "nearest", ensemble="union")
    shutil.rmtree(build(sample, "nearest:share=0.9").folder)
    notes = write("runs/.cache/fit/notes/mine.txt", "not a step")
    before = size_of("runs")
    planned = cli("run", "clean", "--dry-run", "--json").json
    assert (planned["done"], size_of("runs")) == (False, before)
    result = cli("run", "clean")
    assert f"No run refers to {planned['steps']} steps" in result.err
    assert before - size_of("runs") == planned["size"] > 0
    assert notes.exists()
    toys.clear()
    assert build(sample, "nearest", ensemble="union").folder == kept.folder
    assert toys == []
    build(sample, "nearest:share=0.9")
    assert "fit 0" in toys


def test_clean_spares_an_interrupted_build_unless_told(sample, monkeypatch, toys):
    interrupt(sample, monkeypatch)
    assert clefkit.clean_runs().unfinished_size > 0
    toys.clear()
    interrupt(sample, monkeypatch)
    assert "fit 0" not in toys
    assert clefkit.clean_runs(unfinished=True).size > 0
    interrupt(sample, monkeypatch)
    assert "fit 0" in toys
    shutil.rmtree(build(sample, "nearest", ensemble="union").folder)
    assert clefkit.clean_runs().unfinished_size == 0


def test_clean_spares_what_the_reused_steps_of_an_interrupted_build_need(tmp_path, reporter):
    def prepare(folder, step):
        step.shared("model", {}, lambda inner, _: write(inner / "weights", "fetched"))

    def cut_off():
        with Journal(tmp_path / "runs/.cache") as journal:
            cache = StepCache(tmp_path / "runs/.cache", reporter, journal=journal)
            cache.run("prepare", {}, prepare)
            cache.run("fit", {}, lambda *_: 1 / 0)

    StepCache(tmp_path / "runs/.cache", reporter).run("prepare", {}, prepare)
    with pytest.raises(ZeroDivisionError):
        cut_off()
    assert clefkit.clean_runs().steps == 0


def test_clean_refuses_during_a_build_and_beside_a_run_it_cannot_read(sample, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(toy_plugins, "thumbnail", lambda image: clefkit.clean_runs())
        with pytest.raises(ClefkitError, match="Clean when it has ended"):
            build(sample, "nearest")
    write(build(sample, "frequent").folder / "manifest.json", "{")
    with pytest.raises(ClefkitError, match="Nothing was cleaned"):
        clefkit.clean_runs()


def test_a_full_disk_is_named_and_harms_no_run(sample, cli, monkeypatch):
    run = build(sample, "frequent", name="kept")

    def fill(path, **arrays):
        path.write_text("half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    command = ("run", "build", "--data", sample, "--tagger", "nearest", "--name", "kept", "--force")
    with monkeypatch.context() as patch:
        patch.setattr("numpy.savez", fill)
        result = cli(*command)
    assert (result.code, "clefkit run clean" in result.err) == (1, True)
    assert clefkit.open_run("kept") == run
    assert not list(Path("runs").rglob("*.partial"))
    assert cli(*command).code == 0


def test_a_changed_byte_in_a_model_is_named_and_the_run_still_scores(sample, cli):
    run = build(sample, "frequent")
    model = next(Path("runs/.cache/fit", run.manifest.stages[0].fit_key).rglob("*.npy"))
    content = model.read_bytes()
    write(model.with_name("new"), content[:-1] + b"\x01").replace(model)
    result = cli("run", "predict", run.name, sample / "test", "--out", "out.csv")
    assert (result.code, "damaged (model/shares.npy has changed)" in result.err) == (1, True)
    assert clefkit.score(run.folder).scores == run.scores.scores
