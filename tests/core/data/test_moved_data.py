"""Which data a run's scores and its recipe use, once the data has moved or the run is another's."""

import shutil
from pathlib import Path

import pytest

import clefkit
from clefkit.api import ClefkitError
from clefkit.data.sample import ID_PREFIX
from support import write
from support.data_sets import baseline, by_split, items


def data_of(run):
    return clefkit.preview_run(clefkit.Recipe.load(run)).recipe.data


def test_the_built_in_sample_does_not_stand_in_for_a_moved_one():
    run = baseline(by_split("d", items(ID_PREFIX + "{split}_{number}")))
    Path("d").rename("moved")
    with pytest.raises(ClefkitError, match=r"no longer at .*--data DIR"):
        clefkit.score(run.folder)
    assert clefkit.score(run.folder, data="moved").scores == run.scores.scores


def test_the_users_data_wins_over_the_path_in_a_team_mates_recipe(monkeypatch):
    theirs, mine = by_split("theirs").resolve(), by_split("mine").resolve()
    for data in (theirs, mine):
        (data / "valid_concepts.csv").rename(data / "held.csv")
    run = baseline(theirs, files={"valid_concepts": "held.csv"})
    copy = shutil.copytree(run.folder, "inbox/run")
    assert data_of(copy) == theirs
    write("clefkit.toml", 'data = "mine"')
    assert (data_of(copy), data_of(run.folder)) == (mine, theirs)
    Path("clefkit.toml").unlink()
    shutil.rmtree(theirs)
    with pytest.raises(ClefkitError, match="--data DIR"):
        data_of(copy)
    monkeypatch.setenv("CLEFKIT_DATA", str(mine))
    assert (data_of(copy), data_of(run.folder)) == (mine, mine)


def test_a_run_in_the_stated_runs_folder_keeps_its_data(monkeypatch, cli):
    data = by_split("d").resolve()
    baseline(data).root.rename("elsewhere")
    (run,) = Path("elsewhere").glob("[!.]*")
    monkeypatch.setenv("CLEFKIT_DATA", str(by_split("other").resolve()))
    assert not cli("run", "build", "--recipe", str(run), "--runs", "elsewhere", "--name", "b").code
    assert clefkit.Recipe.load("elsewhere/b", runs="elsewhere").data == data
