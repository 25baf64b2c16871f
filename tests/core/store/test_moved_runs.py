"""A run that is moved or renamed keeps its models, and the runs that use it keep working."""

import shutil
from pathlib import Path

import pytest

import clefkit
from clefkit.store.runs import data_folder_of
from stored.record import write_data
from support import build, rows, write

pytestmark = pytest.mark.usefixtures("toys")


@pytest.fixture
def data():
    return write_data(Path("data"))


def move(run, place):
    Path(place).parent.mkdir(parents=True, exist_ok=True)
    return run.folder.rename(place)


def predicts_as_built(run):
    """Predict with the fitted models, not from cached predictions."""
    shutil.rmtree("runs/.cache/score", ignore_errors=True)
    clefkit.predict(run, "data/test", out="again.csv")
    return rows("again.csv") == rows(clefkit.open_run(run).folder / "submission.csv")


def test_clean_keeps_the_models_of_moved_runs(data, cli):
    places = ["runs/final/best", "runs/.old/a/b/best", "runs/linked/best", "runs/other/best"]
    shutil.rmtree(build(data, "nearest:share=0.9").folder)
    build(data, "frequent", name="other")
    Path("elsewhere").mkdir()
    Path("runs/linked").symlink_to(Path("elsewhere").absolute())
    Path("elsewhere/loop").symlink_to(Path("runs").absolute())
    write("runs/notes/site/manifest.json", "another tool's")
    for seed, place in enumerate(places):
        move(build(data, f"nearest:seed={seed}", name="a"), place)

    assert cli("run", "clean", "--yes", "--json").json["steps"] > 0

    assert all(map(predicts_as_built, places))


def test_a_moved_run_is_a_member_and_is_exported(data):
    best = move(build(data, "nearest", name="a"), "runs/final/best")
    member = build(data, "@final/best", name="b")
    assert rows(member.folder / "submission.csv") == rows(best / "submission.csv")
    clefkit.export_run(best, "best.zip")
    shutil.rmtree("runs")
    assert predicts_as_built(clefkit.import_run("best.zip").run.folder)


@pytest.mark.parametrize("use", ["@a", "memory:init=@a"])
def test_a_runs_recipe_finds_a_moved_run_and_not_its_namesake(data, use):
    used = build(data, captioners=["memory"], name="a")
    user = build(data, captioners=[use], name="b")
    move(used, "runs/parts/renamed")
    build(data, captioners=["constant"], name="a")
    again = clefkit.build_run(clefkit.Recipe.load(user.folder), name="again")
    assert again.manifest.stages[0].upstream == user.manifest.stages[0].upstream


def test_a_run_finds_the_run_that_it_uses_after_both_have_moved(data):
    used = build(data, "nearest", name="a")
    user = move(build(data, "@a", name="b"), "runs/final/user")
    move(used, "runs/parts/renamed")
    build(data, "nearest:share=0.9", name="a")
    clefkit.clean_runs()
    assert predicts_as_built(user)
    assert len(clefkit.export_run(user, "user.zip").runs) == 2


def test_clean_keeps_the_models_of_a_run_outside_that_a_run_inside_uses(data):
    outside = move(build(data, "nearest", name="a"), "kept/a")
    build(data, f"@{outside}", name="b")
    clefkit.clean_runs()
    assert predicts_as_built(outside)


def test_a_moved_run_of_the_built_in_sample_finds_its_data(monkeypatch):
    in_cache = write_data(Path("runs/.cache/sample/files").absolute())
    monkeypatch.setattr("clefkit.pipeline.job.cached_sample", lambda cache: in_cache)
    run = build(None, "frequent", name="a")
    move(run, "runs/final/best")
    assert data_folder_of(clefkit.open_run("final/best")) == in_cache
