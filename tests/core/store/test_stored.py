"""Runs that an earlier release stored still open, predict and rebuild."""

import shutil
from pathlib import Path

import pytest

import clefkit
from clefkit.store.runs import ids_fitted_on
from stored.record import RECIPES, write_data
from support import TESTS, build, write


@pytest.fixture(params=sorted(path.name for path in (TESTS / "stored").glob("format-*")))
def stored(request):
    shutil.copytree(TESTS / "stored" / request.param, Path.cwd(), dirs_exist_ok=True)
    write_data(Path("data"))


@pytest.mark.parametrize("name", RECIPES)
def test_a_stored_run_opens_scores_and_predicts(stored, name):
    run = clefkit.open_run(name)
    assert ids_fitted_on(run)
    assert clefkit.score(name, metrics=list(run.scores.scores)).scores == run.scores.scores
    clefkit.predict(name, "data/test", out="again.csv")
    assert Path("again.csv").read_bytes() == (run.folder / "submission.csv").read_bytes()


@pytest.mark.parametrize("name", RECIPES)
def test_a_stored_run_is_explained(stored, name):
    file = min(Path("data/test").iterdir())
    [image] = clefkit.explain(name, file, out="page.html", data="data").images
    predicted = [one for one in image.concepts if one.status == "predicted"]
    label = image.caption or tuple(one.cui for one in predicted)
    assert {file.stem: label} == clefkit.predict(name, file)
    assert image.neighbours
    assert all(one.confidence for one in predicted) == (name != "nested")  # It has a final fit.


@pytest.mark.parametrize("name", RECIPES)
def test_a_stored_recipe_builds(stored, name):
    before = clefkit.open_run(name)
    after = clefkit.build_run(clefkit.Recipe.load(before.folder), name="again")
    assert [s.plugin for s in after.manifest.stages] == [s.plugin for s in before.manifest.stages]
    assert clefkit.validate(after.upload, ids="data").valid


def test_a_build_neither_reuses_nor_replaces_an_earlier_release_s_models(stored):
    recipe = clefkit.Recipe.load("runs/mean")
    with pytest.raises(clefkit.api.ClefkitError, match=r"by an earlier release.*--force"):
        clefkit.build_run(recipe, name="mean")
    assert not any(clefkit.preview_run(recipe, name="again").fitted.values())


def test_a_recorded_submission_is_kept(stored, cli):
    assert "17" in cli("run", "show", "mean").out.partition("ubmission")[2]


def test_a_model_is_keyed_on_the_names_wherever_they_were_found():
    data = write_data(Path("data"))
    keys = {build(data, "frequent").manifest.stages[0].fit_key}
    for name in ("Grey", "Gray"):
        write(data / "cui_names.csv", f"CUI,Name\nC0000001,{name}\n")
        keys.add(build(data, "frequent").manifest.stages[0].fit_key)
    assert len(keys) == 3
