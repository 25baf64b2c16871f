"""The ladders of `run auto`, as packages state them."""

import pytest

from clefkit.auto.ladder import installed_ladder
from clefkit.loader import registry
from clefkit.pipeline.job import resolve_plan
from clefkit.store.steps import StepCache
from support import write

RUNG = '[[rungs]]\nname = "mine"\nlevel = 35\n'


@pytest.fixture
def ladder_with(install, reporter):
    def read(text):
        write("site/their_recipes/__init__.py", "")
        write("site/their_recipes/mine.toml", 'taggers = ["knn"]')
        write("site/their_recipes/ladders/concepts.toml", text)
        install("theirs", "their_recipes", group="clefkit.recipes")
        return installed_ladder("concepts", reporter)

    return read


@pytest.mark.parametrize("task", ["concepts", "captions"])
def test_every_bundled_rung_resolves_to_a_plan(task, reporter, tmp_path):
    ladder = installed_ladder(task, reporter)
    cache = StepCache(tmp_path / "cache", reporter)
    assert {resolve_plan(rung.recipe, None, {}, cache).task for rung in ladder.rungs} == {task}
    assert len(ladder.rungs) > 3
    assert ladder.merge
    assert not reporter.warnings


def test_a_packages_rung_takes_its_place(ladder_with):
    write("mine/notes.txt", "A folder of the same name is not the recipe.")
    ladder = ladder_with(f'format = 1\nmerge = "vote"\n{RUNG}gpu_gib = 14\nextras = ["lora"]')
    at = [rung.name for rung in ladder.rungs].index("mine")
    mine, below = ladder.rungs[at], ladder.rungs[at - 1]
    assert (mine.recipe.taggers, mine.gpu_gib, mine.extras) == (["knn"], 14, ["lora"])
    assert (below.name, ladder.merge) == ("cpu-concepts", "select")


def test_the_highest_rungs_file_names_the_merge(ladder_with):
    assert ladder_with(f'merge = "vote"\n{RUNG.replace("35", "999")}').merge == "vote"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[[rungs", "concepts.toml"),
        ("format = 1", "'rungs'"),
        (f"format = 99\n{RUNG}", "Upgrade clefkit"),
        (RUNG.replace("35", "nan"), "level"),
        (RUNG + "gpu_gb = 3", "gpu_gb"),
        (RUNG.replace("mine", "mime"), "'mime' is not a recipe"),
        (RUNG + 'recipe = { captioners = ["constant"] }', "does not predict concepts"),
    ],
)
def test_a_broken_ladder_is_named_and_left_out(ladder_with, reporter, text, cause):
    names = [rung.name for rung in ladder_with(text).rungs]
    assert (names[0], "mine" in names) == ("frequent", False)
    (warning,) = reporter.warnings
    assert cause in warning
    assert "their_recipes" in warning


def test_no_ladder_at_all_is_an_error(cli, monkeypatch):
    monkeypatch.setattr(registry, "recipe_folders", list)
    result = cli("run", "auto", "--task", "concepts", "--time", "1h")
    assert (result.code, "Reinstall clefkit" in result.err) == (1, True)
