"""Each conformance check catches a plugin that has its fault."""

import json
import random
from dataclasses import replace
from itertools import count
from typing import ClassVar

import numpy as np
import pytest

from clefkit.api import (
    Captioner,
    ConceptScores,
    Ensembler,
    Metric,
    PostProcessor,
    ScoreEnsembler,
    Scoring,
    Tagger,
)
from clefkit.testing import ConformanceError, check_plugin
from clefkit_plugins.editions.years import Edition2026

# Stands in for an unseeded draw, two of which can agree by rng.
NEVER_THE_SAME = (1 - step * 0.618 % 0.9 for step in count())


def brightness(image):
    return np.mean(image.open()) / 255


class Grey(Tagger):
    name = "grey"
    memory: ClassVar[dict] = {}
    fault: str = ""

    def fit(self, data, folder, context):
        shares = data.targets(data.train).mean(axis=0)
        if self.fault == "unseeded fit":
            shares *= next(NEVER_THE_SAME)
        shared = context.shared("shares", {}, lambda out, _: np.save(out / "s.npy", shares))
        np.save(folder / "s.npy", shares)
        self.memory["shares"] = shares
        paths = {
            "own path": folder / "s.npy",
            "cache": shared / "s.npy",
            "image": data.train[0].path,
        }
        (folder / "paths").write_text(json.dumps(paths, default=str))

    def score(self, images, folder, context):
        if path := json.loads((folder / "paths").read_text()).get(self.fault):
            np.fromfile(path)
        if self.fault == "writes":
            (folder / "log").touch()
        shares = self.memory["shares"] if self.fault == "memory" else np.load(folder / "s.npy")
        greys = np.array([brightness(image) for image in images])
        faulty = {
            "few": greys[1:],
            "range": greys + 9,
            "sorted": np.sort(greys),
            "reversed": greys[::-1],
            "normalised": greys / greys.sum(),
            "squeezed": greys.squeeze(),
            "unseeded score": greys * next(NEVER_THE_SAME),
        }
        return [shares * grey for grey in faulty.get(self.fault, greys)]


class Sampler(Captioner):
    name = "sampler"

    def fit(self, data, folder, context):
        pass

    def caption(self, images, folder, context):
        rng = random.Random(self.seed)
        return [["Same first.", f"Then {rng.random()}"] for _ in images]


class Scaled(ScoreEnsembler):
    name = "scaled"

    def merge(self, members, folder, context):
        scores = members[0].scores
        return ConceptScores(concepts=scores.concepts, values=scores.values / scores.values.max())


class Stacked(Ensembler):
    name = "stacked"
    tasks = ("concepts",)

    def combine(self, members, folder, context):
        return [label for member in members for label in member.labels]


class Upper(PostProcessor):
    name = "upper"
    tasks = ("captions", "concepts")

    def revise(self, drafts, folder, context):
        return [str(label).upper() for label in drafts.labels]


class BadlyNamed(PostProcessor):
    name = "two words"
    tasks = ("captions",)

    def revise(self, drafts, folder, context):
        return drafts.labels


class Commaless(Stacked):
    tasks = "concepts"


class Length(Metric):
    name = "length"
    task = "captions"
    fault: str = ""

    def settings(self):
        return {"model": object() if self.fault == "settings" else "none"}

    def measure(self, evaluation, reporter):
        values = [len(caption) for caption in evaluation.predicted]
        if self.fault == "divides":
            return [1 / value for value in values]
        if self.fault == "cache" and evaluation.cache:
            stale = evaluation.cache.exists()
            evaluation.cache.mkdir(exist_ok=True)
            return [value + stale for value in values]
        faulty = {
            "mean": [np.mean(values)],
            "nan": [np.nan] * len(values),
            "sorted": sorted(values),
            "relative": [value / sum(values) for value in values],
        }
        return faulty.get(self.fault, values)


def edition(**changes):
    return type("Changed", (Edition2026,), {"__module__": __name__, **changes})()


LAYOUT, FORM = Edition2026.layout, Edition2026.submission
FAULTS = {
    "one result per image": [
        *(Grey(fault=fault) for fault in ("few", "range")),
        *(Length(fault=fault) for fault in ("mean", "nan")),
        Stacked(),
        Upper(),
    ],
    "independent of order": [
        *(Grey(fault=fault) for fault in ("sorted", "reversed")),
        Sampler(),
        Length(fault="sorted"),
    ],
    "independent of batch": [
        *(Grey(fault=fault) for fault in ("normalised", "squeezed")),
        Scaled(),
        Length(fault="relative"),
    ],
    "same seed, same result": [Grey(fault="unseeded fit"), Grey(fault="unseeded score")],
    "reloads from a moved folder": [
        Grey(fault=fault) for fault in ("own path", "cache", "image", "memory")
    ],
    "only reads its folder": [Grey(fault="writes")],
    "can be registered": [BadlyNamed(), Commaless()],
    "same input, same result": [Length(fault="cache")],
    "scores empty labels": [Length(fault="divides")],
    "has a signature": [Length(fault="settings")],
    "has a usable layout": [
        edition(layout=replace(LAYOUT, images="{split}")),
        edition(layout=replace(LAYOUT, concepts=("concepts.csv",))),
        edition(layout=replace(LAYOUT, images=("{split}/{year}",))),
    ],
    "names what is installed": [
        edition(concepts=Scoring(metrics=("f2",))),
        edition(concepts=Scoring(metrics=("rouge1",))),
        edition(concepts=Scoring(metrics=("f1",), baseline="constant")),
        edition(concepts=Scoring(metrics=("f1",), aggregates={"both": ("f1", "f1_manual")})),
    ],
    "accepts what it writes": [edition(submission=replace(FORM, delimiters=":"))],
}


@pytest.mark.parametrize("plugin", [Grey(), Length(), edition()], ids=lambda plugin: plugin.kind)
def test_without_its_fault_a_plugin_passes(plugin):
    assert check_plugin(plugin) is None


@pytest.mark.parametrize(
    ("rule", "plugin"),
    [(rule, plugin) for rule, plugins in FAULTS.items() for plugin in plugins],
    ids=lambda value: getattr(value, "fault", None),
)
def test_a_fault_is_caught_under_its_rule(rule, plugin):
    with pytest.raises(ConformanceError) as caught:
        check_plugin(plugin)
    assert caught.value.rule == rule


def test_a_heavy_import_is_caught(install):
    source = "import scipy\nfrom test_conformance import Length\nclass Heavy(Length): ...\n"
    install("heavy", "heavy_plugin", source)
    with pytest.raises(ConformanceError, match="light import: importing heavy_plugin loads scipy"):
        check_plugin(__import__("heavy_plugin").Heavy())
