"""The plugins of docs/extending.md and of examples/ work as shown."""

import runpy
import shutil
import sys
from importlib import import_module

import numpy as np
import pytest

from clefkit.api import ConceptScores, Predictions
from clefkit.testing import check_plugin
from support import REPOSITORY, build, write
from support.manual import FILES, commands

EXAMPLES = REPOSITORY / "examples"
TINY = "backbone=test_resnet,weights=none,image_size=32,freeze=true,epochs=1"


@pytest.fixture
def saved(tmp_path, monkeypatch):
    """Save the page's files, as a reader would."""
    for name, code in FILES.items():
        write(name, code)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    for name in FILES:
        sys.modules.pop(name.removesuffix(".py"), None)


@pytest.fixture
def follow(cli, sample, monkeypatch):
    """Run the commands of some sections, and return the last one's JSON."""
    monkeypatch.setenv("CLEFKIT_DATA", str(sample))

    def run(*headings):
        for command in (command for heading in headings for command in commands(heading)):
            result = cli(*command, "--json")
            assert result.code == 0, result.out + result.err
        return result.json

    return run


def test_the_tutorials_plugin_passes_the_tutorials_test(saved):
    test = runpy.run_path("test_plugins.py")["test_it_keeps_the_contract"]
    plugins = test.pytestmark[0].args[1]
    kinds = {plugin.kind for plugin in plugins}
    assert kinds == {"tagger", "captioner", "ensembler", "post-processor"}
    for plugin in plugins:
        test(plugin)
    check_plugin(import_module("length_ratio").LengthRatio())


@pytest.mark.trial
def test_the_plugins_for_concepts_build_as_shown(saved, follow):
    follow("A tagger")
    for heading in ("An ensembler of scores", "A post-processor"):
        run = follow(heading)
        assert run["stages"][-1]["valid"]["f1"] > run["baseline"]["valid"]["f1"], heading


@pytest.mark.trial
def test_the_plugins_for_captions_build_and_score_as_shown(saved, follow):
    scored = follow("A captioner", "An ensembler of labels", "Metrics and editions")
    assert 0.5 < scored["scores"]["length-ratio"] < 2


def test_the_ensembler_builds_on_unlike_members_with_decision_options(saved, sample):
    ensemble = "./power_mean.py:PowerMean:power=3,decide=threshold"
    build(sample, "frequent", ensemble="union", name="labels")
    build(sample, "@labels", "./brightness.py:BrightnessTagger:min_count=30", ensemble=ensemble)


def test_the_ensembler_aligns_other_columns_and_members_without_scores(saved):
    aligned, concepts = import_module("power_mean").aligned, ("C1", "C2", "C3")
    labelled = {"images": [None], "labels": [("C9", "C2")]}
    scores = ConceptScores(concepts=("C3", "C9", "C1"), values=np.float32([[0.25, 1, 0.5]]))
    assert aligned(Predictions(**labelled, scores=scores), concepts).tolist() == [[0.5, 0, 0.25]]
    assert aligned(Predictions(**labelled), concepts).tolist() == [[0, 1, 0]]


def test_the_torch_taggers_train(sample):
    file = EXAMPLES / "torch_tagger.py"
    weighted = f"{file}:Weighted:model=test_resnet,download=false,image_size=32,epochs=1"
    build(sample, weighted, f"{file}:Prototypes:{TINY}", ensemble="mean")


def test_the_torch_captioner_trains_and_goes_on_to_rewards_and_guidance(follow):
    shutil.copytree(EXAMPLES, "examples")
    follow("A torch module as a captioner")


def test_the_torch_captioners_train_as_instances_in_a_recipe(sample, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    example, brief = import_module("torch_captioner"), {"epochs": 1, "max_tokens": 8}
    backbone = {"backbone": "test_resnet", "weights": "none", "image_size": 32, "freeze": True}
    for plugin in (example.Mine(lr=1e-3, **brief), example.OnFeatures(**backbone, **brief)):
        assert build(sample, captioners=[plugin]).upload


def test_the_search_gives_beams_and_samples():
    found = runpy.run_path(str(EXAMPLES / "search.py"))
    assert len(found["beams"]) == 2
    assert [len(samples) for samples in found["samples"]] == [3, 3]
