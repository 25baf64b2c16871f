"""A plugin that gives the wrong thing is told the file, the method, and what it must give."""

import re
from textwrap import dedent

import pytest

import clefkit
from clefkit.api import ClefkitError
from clefkit.loader.classes import from_file
from clefkit.testing import ConformanceError, check_plugin, checks
from support import write
from support.small_sample import small_sample

BASES = """\
import numpy as np
from clefkit import api
from clefkit_plugins.editions.years import Edition2026

class Tagger(api.NeighbourSearch, api.ConceptGradients, api.Tagger):
    def fit(self, data, folder, context): (folder / "n").write_text(str(len(data.concepts)))
    def score(self, images, folder, context):
        return np.full((len(images), int((folder / "n").read_text())), 0.9)
    def concept_maps(self, image, columns, *_): return np.ones((len(columns), 2, 2))
    def nearest_images(self, images, *_): return [[] for _ in images]

class Captioner(api.Captioner):
    def fit(self, *_): pass
    def caption(self, images, *_): return ["A scan."] * len(images)

class Merger(api.ScoreEnsembler):
    def merge(self, members, *_): return members[0].scores

class Combiner(api.Ensembler):
    tasks = ("concepts",)
    def combine(self, members, *_): return members[0].labels

class Post(api.PostProcessor):
    tasks = ("concepts",)
    def revise(self, drafts, *_): return drafts.labels

class Metric(api.Metric):
    task = "captions"
    def measure(self, evaluation, *_): return [1] * len(evaluation.ids)
"""
TORCH_BASES = """\
import clefkit
from torch import nn

class Whole(clefkit.TorchTagger):
    image_size: int = 4
    epochs: int = 1
    def make_network(self, concepts, _):
        return nn.Sequential(nn.Flatten(), nn.Linear(48, len(concepts)))

class OnBackbone(clefkit.BackboneTagger):
    backbone: str = "test_resnet"
    weights: clefkit.api.Weights = "none"
    def make_head(self, width, concepts): return nn.Linear(width, len(concepts))

class Decoding(clefkit.BackboneCaptioner):
    backbone: str = "test_resnet"
    weights: clefkit.api.Weights = "none"
"""
MINE = "./mine.py:Mine"
RECIPES = {
    **{base: {"taggers": [MINE]} for base in ("Tagger", "Whole", "OnBackbone")},
    **{base: {"captioners": [MINE]} for base in ("Captioner", "Decoding")},
    **{base: {"taggers": ["frequent"], "ensemble": MINE} for base in ("Merger", "Combiner")},
    "Post": {"taggers": ["frequent"], "post": [MINE]},
    "Metric": {"captioners": [f"constant:sample=3,metric={MINE}"]},
    "Edition2026": {"taggers": ["frequent"], "edition": MINE},
}


@pytest.fixture(scope="module")
def sample(whole_sample, tmp_path_factory):
    return small_sample(whole_sample, tmp_path_factory.mktemp("small"))


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """One cache for all, so that the images are checked once."""
    return tmp_path_factory.mktemp("runs")


def faulty(base, method, result, bases=BASES):
    """Write the plugin. Return a pattern for the place of its method."""
    text = f"{bases}\nclass Mine({base}):\n    def {method}(self, a=0, *_): return {result}\n"
    path = write("mine.py", text).resolve()
    return re.escape(f"`{method}` ({path}, line {len(text.splitlines())})")


def build(base, sample, runs):
    return clefkit.build_run(clefkit.Recipe(data=sample, **RECIPES[base]), runs=runs)


@pytest.mark.parametrize(
    ("base", "method", "result", "gave", "needed"),
    [
        ("Tagger", "score", "None", "None", "a row of scores"),
        ("Tagger", "score", "[[0.1] * n for n, _ in enumerate(a)]", "0 scores", "a row of scores"),
        ("Tagger", "score", "[[[0.1], [0.1, 0.2]]] * len(a)", "cannot read", "a row of scores"),
        ("Tagger", "score", "[{'C1': 0.5}] * len(a)", "the dict {'C1': 0.5}", "a row of scores"),
        (
            "Tagger",
            "score",
            "[['x'] * len(next(iter(super().score(a, *_))))] * len(a)",
            "not numbers",
            "0 to 1",
        ),
        ("Tagger", "tune", "0.5", "0.5", "a dict of JSON values"),
        ("Tagger", "tune", "{'cut': 0.5}", "'cut'", "'threshold'"),
        ("Tagger", "tune", "{'threshold': object()}", "object", "JSON values"),
        ("Tagger", "assign", "None", "None", "CUIs"),
        ("Tagger", "assign", "a.values > 0.5", "which is not a CUI", "CUIs"),
        ("Tagger", "models", "'resnet18'", "'resnet18'", "a list"),
        ("Tagger", "metrics", "None", "None", "a list"),
        ("Tagger", "idle_options", "['seed']", "the list", "a dict"),
        ("Tagger", "carried_options", "None", "None", "a dict"),
        ("Captioner", "caption", "{image.id: 'A.' for image in a}", "the dict", "in order"),
        ("Captioner", "caption", "'x' * len(a)", "'xxx", "in order"),
        ("Captioner", "caption", "[None] * len(a)", "None as a caption", "a str"),
        ("Captioner", "stores_captions", "'perhaps'", "'perhaps'", "True, False or None"),
        ("Merger", "merge", "a[0].scores.values", "an array of shape", "a ConceptScores"),
        ("Merger", "merge", "api.ConceptScores(concepts=None, values=[])", "None", "CUIs"),
        ("Merger", "merge", "api.ConceptScores(concepts=['C1'], values=0)", "0", "a row"),
        ("Combiner", "combine", "a[0]", "Predictions", "CUIs"),
        ("Combiner", "needs_tune", "None", "None", "True or False"),
        ("Post", "revise", "a.labels[1:]", "results for", "for each image"),
        ("Metric", "measure", "0.5", "0.5", "a finite number or None for each"),
        ("Metric", "measure", "['good'] * len(a.ids)", "'good' as a value", "a finite number"),
        ("Metric", "judge", "[0.5]", "the list", "a function"),
        ("Metric", "judge", "lambda _: [0.5]", "1 values", "each of the 2 images"),
        ("Metric", "settings", "None", "None", "a dict"),
        ("Metric", "model_sources", "['a']", "the list", "a dict"),
        ("Edition2026", "scoring", "('f1',)", "the tuple", "a Scoring"),
    ],
)
def test_in_a_build_and_in_check_plugin(
    sample, runs, monkeypatch, base, method, result, gave, needed
):
    place = faulty(base, method, result)
    message = f"gave .*{re.escape(gave)}.* from {place}. It must give .*"
    with pytest.raises(ClefkitError, match=message + re.escape(needed)):
        build(base, sample, runs)
    monkeypatch.setattr(checks, "_check_import", lambda module: None)  # It starts a process.
    with pytest.raises(ConformanceError, match=place):
        check_plugin(from_file(MINE)())


@pytest.mark.parametrize(
    ("base", "method", "result"),
    [
        ("Whole", "make_network", "None"),
        ("Whole", "make_network", "nn.Flatten()"),
        ("Whole", "make_loss", "None"),
        ("Whole", "make_loss", "lambda logits, targets: 0.5"),
        ("Whole", "make_optimizer", "None"),
        ("OnBackbone", "starting_tensors", "None"),
        ("OnBackbone", "make_head", "nn.Linear"),
        ("Decoding", "target_text", "a.split()"),
        ("Decoding", "make_decoder", "None"),
        ("Decoding", "new_decoder", "nn.Identity()"),
    ],
)
def test_the_methods_of_a_torch_plugin(sample, runs, base, method, result):
    with pytest.raises(ClefkitError, match=faulty(base, method, result, TORCH_BASES)):
        build(base, sample, runs)


def test_a_heads_own_method(sample, runs):
    head = """
        class Head(clefkit.nn.TaggerHead):
            def __init__(self, layer):
                super().__init__()
                self.layer = layer
            def forward(self, features): return self.layer(features)
            def probabilities(self, features): return self(features).tolist()
    """
    bases = f"{TORCH_BASES}import clefkit.nn\n{dedent(head)}"
    faulty("OnBackbone", "make_head", "Head(nn.Linear(a, len(_[0])))", bases)
    options = {"freeze": True, "epochs": 1, "image_size": 32}
    recipe = clefkit.Recipe(data=sample, taggers=[MINE], settings=options)
    with pytest.raises(ClefkitError, match=r"the list .* `probabilities` \(\S+mine.py, line \d+\)"):
        clefkit.build_run(recipe, runs=runs)


@pytest.mark.parametrize(
    ("method", "result"),
    [
        ("nearest_images", "None"),
        ("nearest_images", "[[(0, 0.5)] for _ in a]"),
        ("nearest_images", "[['digest'] for _ in a]"),
    ],
)
def test_in_an_explanation(sample, runs, method, result):
    place = faulty("Tagger", method, result)
    run = build("Tagger", sample, runs)
    with pytest.raises(ClefkitError, match=place):
        clefkit.explain(run.folder, [min((sample / "valid").iterdir())], out="page.html")


def test_in_scoring():
    place = faulty("Metric", "measure", "dict.fromkeys(a.ids, 0.5)")
    table = "ID,Caption\n1,A scan.\n2,Another.\n"
    with pytest.raises(ClefkitError, match=f"the dict .* {place}"):
        clefkit.score(write("a.csv", table), gold=write("gold.csv", table), metrics=[MINE])
