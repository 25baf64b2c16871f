"""Which `clefkit.toml` applies to which data."""

from pathlib import Path

import pytest

import clefkit
from stored.record import write_data
from support import write

SETTINGS = "[settings]\ncnn.image_size = 48\nsplit.seed = 7\n"


@pytest.fixture
def real():
    return write_data(Path("real").resolve())


def options_for(data):
    recipe = clefkit.preview_run(clefkit.Recipe(data=data, taggers=["cnn"])).recipe
    return recipe.taggers[0]["image_size"], recipe.split.seed


def test_real_data_does_not_get_the_settings_of_the_sample_around_it(real, data, cli, monkeypatch):
    command = ("run", "build", "--data", real, "--tagger", "cnn", "--dry-run", "--json")
    [outside] = cli(*command).json["recipe"]["taggers"]
    monkeypatch.chdir(data)
    [inside] = cli(*command).json["recipe"]["taggers"]
    assert inside == outside
    assert inside["weights"] == "required"


@pytest.mark.parametrize("first_line", ['data = "."', ""])
def test_a_data_folders_file_applies_to_that_data_alone(real, monkeypatch, first_line):
    usual = options_for(real)
    monkeypatch.chdir(write_data(Path("other")))
    tables = 'train_concepts = "train_concepts.csv"\ntest_images = "valid"'
    write("clefkit.toml", f"{first_line}\n{SETTINGS}[files]\n{tables}")
    assert options_for(Path.cwd()) == (48, 7) != usual
    assert options_for(real) == usual
    split = clefkit.split_data(real)
    assert (split.options.seed, split.test[0]) == (usual[1], "test_0")
    sweep = clefkit.preview_sweep(clefkit.Recipe(data=real, taggers=["frequent"]), name="sweep")
    assert sweep.points[0].tune_split["seed"] == usual[1]


@pytest.mark.parametrize("first_line", ['data = "real"', 'data = "elsewhere"', ""])
def test_a_projects_file_applies_to_any_data(real, first_line):
    write("training/loop.py", "")
    write("clefkit.toml", f"{first_line}\n{SETTINGS}")
    assert options_for(real) == (48, 7)


def test_a_data_folder_named_like_a_split_does_not_make_the_project_one(real):
    write("clefkit.toml", SETTINGS)
    assert options_for(real.rename("dev").resolve()) == (48, 7)
