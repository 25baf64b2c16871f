"""`doctor` lists and fetches a recipe's models, and warns if its stated memory cannot fit."""

import re

import pytest
import timm

import clefkit
from clefkit.pipeline.stages.stage import Stage
from support import REPOSITORY, write
from support.described_cards import describe_cards

RECIPES = REPOSITORY / "plugins/clefkit_plugins/recipes"
LARGE = 'memory_gib = 40\ncaptioners = ["vlm:model=some/model"]'


def test_doctor_lists_a_recipes_models_and_fetches_them(sample, cli, monkeypatch):
    create, fetched = timm.create_model, []

    def hub(name, pretrained, **arguments):
        if pretrained and name != "test_resnet":
            raise OSError("no such model")
        fetched.extend([name] * pretrained)
        return create(name, pretrained=False, **arguments)

    monkeypatch.setattr(timm, "create_model", hub)
    assert cli("doctor", "--tagger", "knn", "--json").json["needs"][0]["models"] == [
        "facebook/dinov2-small"
    ]
    plan = (
        "--data",
        sample,
        "--tagger",
        "cnn:backbone=test_resnet,weights=required,freeze=true,epochs=1",
    )
    listed = cli("doctor", *plan, "--json").json
    assert listed["needs"] == [
        {"stage": "cnn", "models": ["test_resnet"], "ready": False, "problem": None}
    ]
    assert (listed["machine"]["disk"] > 0, fetched) == (True, [])
    assert "ready" in cli("doctor", *plan, "--download").out
    assert cli("run", "build", *plan).code == 0
    assert fetched == ["test_resnet"]
    refused = cli("doctor", "--tagger", "cnn:backbone=test_vit,image_size=160", "--download")
    assert (refused.code, "could not be fetched" in refused.out) == (1, True)
    assert cli("doctor", "--download").code == 2


def test_the_stated_memory_is_compared_with_the_smallest_card(cli, monkeypatch):
    command = ("doctor", "--recipe", write("big.toml", LARGE))
    describe_cards(monkeypatch, "H100", "T4")
    result = cli(*command)
    assert result.code == 0
    assert "needs at least 40 GiB, and T4 has 15.0 GiB" in " ".join(result.out.split())
    changed = cli(*command, "--set", "quantize=4bit", "--json").json
    assert (changed["stated_memory_gib"], changed["memory_problems"]) == (40, [])
    describe_cards(monkeypatch, "H100")
    assert cli(*command, "--json").json["memory_problems"] == []


def test_the_warning_comes_before_the_download(monkeypatch, reporter):
    describe_cards(monkeypatch, "T4")
    warned = []
    monkeypatch.setattr(Stage, "prepare", lambda _: warned.extend(reporter.warnings))
    recipe = clefkit.Recipe.load(write("big.toml", LARGE))
    found = clefkit.diagnose(recipe, download=True, reporter=reporter)
    assert (warned, len(warned)) == (found.memory_problems, 1)


def test_a_card_that_fails_still_gets_a_report(cli, monkeypatch):
    describe_cards(monkeypatch, "P100")
    result = cli("doctor", "--recipe", "t4-captions")
    assert (result.code, result.out.count("has no kernels"), "vlm" in result.out) == (0, 1, True)


@pytest.mark.parametrize("name", sorted(file.stem for file in RECIPES.glob("*.toml")))
def test_the_listing_and_the_manual_give_a_recipes_stated_memory(cli, name):
    stated = clefkit.Recipe.load(name).memory_gib
    assert re.search(rf"{name} +{stated} ", cli("plugins", "list").out)
    manual = (REPOSITORY / "docs/scaling.md").read_text()
    assert re.search(rf"\| `{name}` \| {stated}0? \|", manual)
