"""A file that changes during a build leaves no wrong result in the cache."""

import os
import sys
from pathlib import Path

import pytest
from PIL import Image

import clefkit
from clefkit.api import ClefkitError
from stored.record import write_data
from support import build, rows, write
from support.cache import fit_ids

READER = """
from pathlib import Path
from PIL import Image
from clefkit.api import Captioner, hookimpl

EVENTS = {}

def happen(moment):
    EVENTS.pop(moment, lambda: None)()

class Reader(Captioner):
    name = "reader"
    by_path: bool = False
    word: Path | None = None

    def grey(self, image):
        return (Image.open(image.path) if self.by_path else image.open()).convert("L").tobytes()[0]

    def fit(self, data, folder, context):
        def add_up(shared, step):
            (shared / "sum").write_text(str(sum(map(self.grey, data.train))))

        happen("fit")
        total = (context.shared("sum", {}, add_up) / "sum").read_text()
        (folder / "words").write_text(f"{self.word.read_text() if self.word else 'of'} {total}")
        happen("fitted")

    def caption(self, images, folder, context):
        captions = [f"Grey {self.grey(one)} {(folder / 'words').read_text()}" for one in images]
        if images[0].id.startswith("test"):
            happen("predicted")
        return captions

@hookimpl
def clefkit_plugins():
    return [Reader]
"""


@pytest.fixture
def events(install):
    write_data(Path("data"))
    install("readers", "grey_reader", READER)
    clefkit.list_plugins()
    return sys.modules["grey_reader"].EVENTS


def damage_and_repair(*paths):
    saved = {path: (path.read_bytes(), path.stat()) for path in paths}

    def damage():
        for path in paths:
            Image.new("L", (8, 8), 255).save(path)

    def repair():
        for path, (content, status) in saved.items():
            path.write_bytes(content)
            os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))

    return damage, repair


@pytest.mark.parametrize("by_path", [False, True])
@pytest.mark.parametrize(
    ("split", "repaired"), [("test", "later"), ("test", "predicted"), ("train", "fitted")]
)
def test_an_image_that_changes_is_named_and_nothing_wrong_is_kept(events, by_path, split, repaired):
    recipe = clefkit.Recipe(data="data", captioners=[f"reader:by_path={by_path}"])
    right = rows(clefkit.build_run(recipe, runs="clean").folder / "submission.csv")
    damage, repair = damage_and_repair(*Path("data", split).iterdir())
    events.update({"fit": damage, repaired: repair})
    with pytest.raises(ClefkitError, match=rf"{split}_\d+\.png has changed"):
        clefkit.build_run(recipe)
    events.clear()
    repair()
    assert rows(clefkit.build_run(recipe).folder / "submission.csv") == right


def test_features_of_a_changed_image_are_not_kept(events, monkeypatch):
    from clefkit.nn import features

    tagger = "knn:backbone=test_resnet,weights=none,image_size=32,neighbours=3"
    damage, repair = damage_and_repair(Path("data/train/train_3.png"))
    load = features.Backbone.load
    with monkeypatch.context() as patch:
        patch.setattr(features.Backbone, "load", lambda folder: (damage(), load(folder))[1])
        with pytest.raises(ClefkitError, match=r"train_3\.png has changed"):
            build("data", tagger)
    assert not list(Path("runs/.cache/shared-features").glob("*/step.json"))
    repair()
    assert build("data", tagger).upload


def test_a_fit_whose_file_changed_under_it_is_not_reused(events, reporter):
    word = write("word", "first")
    events["fit"] = lambda: write(word, "second")
    mixed = build("data", captioners=["reader:word=word"], name="mixed", reporter=reporter)
    assert any("word changed while this command ran" in one for one in reporter.warnings)
    write(word, "first")
    again = build("data", captioners=["reader:word=word"], name="again")
    assert fit_ids(again) != fit_ids(mixed)
    assert "first" in rows(again.folder / "submission.csv")["test_0"]
    assert "second" in clefkit.predict(mixed, "data/test")["test_0"]
