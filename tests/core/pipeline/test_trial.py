"""Before any training, each stage that is not cached runs on a few images."""

import gc
from pathlib import Path

import pytest
from torch.optim.optimizer import register_optimizer_step_post_hook

import clefkit
from clefkit.api import ClefkitError
from support import build
from support.mock_server import MockServer, error
from support.tiny_plugins import BACKBONE

pytestmark = pytest.mark.trial

GRU = f"cnn-rnn:{BACKBONE},hidden=8,embedding=8,batch_size=8,train_tokens=6,max_tokens=4"
SOURCE = """
import weakref
import numpy as np
from clefkit.api import *

CALLS = []

class Spy(Captioner):
    name = "spy"
    def fit(self, data, folder, context):
        CALLS.append(("trial" if context.is_trial else "fit", self.seed))
    def caption(self, images, folder, context):
        CALLS.append(("caption", len(images)))
        return ["CT of the chest."] * len(images)

class Mute(Spy):
    name = "mute"
    def caption(self, images, folder, context):
        raise KeyError("no voice")

class Spoiler(PostProcessor):
    name = "spoiler"
    tasks = ("captions",)
    def revise(self, drafts, folder, context):
        raise ClefkitError("It cannot revise.")

class Broken(Metric):
    name = "broken"
    task = "captions"
    def measure(self, evaluation, reporter):
        raise ClefkitError("It cannot measure.")

class Greedy(Tagger):
    name = "greedy"
    fewest: int = 100
    def fit(self, data, folder, context):
        assert len(data.train) >= self.fewest and data.targets(data.train).any(axis=0).all()
        np.save(folder / "rates.npy", data.targets(data.train).mean(axis=0))
    def score(self, images, folder, context):
        return [np.load(folder / "rates.npy")] * len(images)

class Large(Spy):
    name = "large"
    def fit(self, data, folder, context):
        assert not any(earlier() for earlier in CALLS), "Out of memory."
        def model():
            return model
        CALLS.append(weakref.ref(model))
        raise ClefkitError("The true cause.")

@hookimpl
def clefkit_plugins():
    return [Spy, Mute, Spoiler, Greedy, Large]
"""


@pytest.fixture
def calls(install):
    install("tried", "tried", SOURCE)
    return __import__("tried").CALLS


@pytest.fixture
def steps():
    taken = []
    with register_optimizer_step_post_hook(lambda *_: taken.append(True)):
        yield taken


def fits(calls):
    return [call for call in calls if call[0] != "caption"]


def stored_fits():
    return list(Path("runs/.cache/fit").glob("*/files"))


@pytest.mark.parametrize(
    ("recipe", "label"),
    [
        ({"captioners": ["spy", "mute"], "ensemble": "consensus"}, "mute"),
        ({"captioners": ["spy"], "post": ["spoiler"]}, "spoiler"),
        ({"captioners": ["spy"], "ensemble": "consensus:utility=own.py:Broken"}, "consensus"),
    ],
)
def test_a_late_stage_fails_before_the_first_one_trains(sample, calls, recipe, label):
    Path("own.py").write_text(SOURCE)
    with pytest.raises((KeyError, ClefkitError), match=f"{label} failed in its trial"):
        build(sample, **recipe)
    assert ("fit", 0) not in calls
    assert not stored_fits()
    assert not list(Path("runs/.cache").glob("*trial*"))


def test_a_reward_fails_after_one_step_of_fine_tuning(sample, steps):
    Path("own.py").write_text(SOURCE)
    with pytest.raises(ClefkitError, match=r"It cannot measure.\ncnn-rnn failed in its trial"):
        build(sample, captioners=[f"{GRU},sft_epochs=5,loss=grpo,reward=own.py:Broken"])
    assert len(steps) == 2  # One on a few images, and one on more.


def test_the_trial_changes_no_result_and_leaves_nothing(sample, steps, reporter):
    recipe = clefkit.Recipe(data=sample, captioners=[f"{GRU},epochs=1,top_p=1"], post=["dedupe"])
    plain = clefkit.build_run(recipe, runs="plain", trial=False)
    alone = len(steps)
    tried = clefkit.build_run(recipe, reporter=reporter)
    assert len(steps) == 2 * alone + 1
    assert tried.upload.read_bytes() == plain.upload.read_bytes()
    assert tried.manifest.stages[0].facts == plain.manifest.stages[0].facts
    assert tried.manifest.warnings == plain.manifest.warnings
    assert sum("epoch 1/1" in note for note in reporter.notes) == 1
    kinds = [
        sorted(step.parts[2] for step in Path(runs).glob(".cache/*/*/files"))
        for runs in ("runs", "plain")
    ]
    assert kinds[0] == kinds[1]


def test_seeds_and_folds_share_one_trial(sample, calls):
    build(sample, captioners=["spy"], members=3, ensemble="consensus")
    assert fits(calls) == [("trial", 0), ("fit", 0), ("fit", 1), ("fit", 2)]


def test_cached_stages_are_not_tried(sample, calls, reporter):
    build(sample, captioners=["spy"], post=["dedupe"], name="first")
    calls.clear()
    build(sample, captioners=["spy"], post=["dedupe"], reporter=reporter)
    assert not any("Trying" in note for note in reporter.notes)
    for member in ("spy", "@first"):
        with pytest.raises(ClefkitError, match="spoiler failed in its trial"):
            build(sample, captioners=[member], post=["spoiler"])
    assert not calls


def test_a_new_decision_rule_scores_nothing_again(sample, toys):
    build(sample, "nearest", "nearest:k=3", ensemble="mean")
    toys.clear()
    build(sample, "nearest:threshold=0.3", "nearest:k=3", ensemble="mean")
    assert not toys


def test_drafts_are_tried_before_their_cross_fitting(sample, toys, calls):
    build(sample, captioners=["memory"], name="first")
    before = len(stored_fits())
    for member in ("memory", "@first"):
        with pytest.raises(ClefkitError, match="spoiler failed in its trial"):
            build(sample, captioners=[member], post=["reader", "spoiler"])
    assert len(stored_fits()) == before + 1  # That of @first, which trains nothing.


def test_a_run_that_has_seen_tune_is_fitted_again_only_after_the_trial(sample, toys, calls):
    build(sample, captioners=["memory"], name="other", split={"seed": 1})
    before = len(stored_fits())
    for member in ("@other", "memory:init=@other"):
        with pytest.raises(ClefkitError, match="spoiler failed in its trial"):
            build(sample, captioners=[member], post=["spoiler"])
    assert len(stored_fits()) == before


def test_a_plugin_that_needs_more_images_gets_them(sample, calls, cli, monkeypatch):
    assert build(sample, "greedy").scores.scores["f1"] > 0
    monkeypatch.setattr("clefkit.pipeline.trial._MORE", (32, 8))
    command = ["run", "build", "--data", sample, "--tagger", "greedy:fewest=150"]
    with pytest.raises(AssertionError, match="pass --no-trial"):
        cli(*command)
    assert cli(*command, "--no-trial").code == 0


def test_the_second_attempt_has_the_memory_of_the_first(sample, calls, request):
    gc.disable()
    request.addfinalizer(gc.enable)
    with pytest.raises(ClefkitError, match="The true cause"):
        build(sample, captioners=["large"])


def test_nothing_is_left_in_the_cache_of_a_run_from_another_folder(sample, toys, calls):
    clefkit.build_run(clefkit.Recipe(data=sample, captioners=["memory"]), name="a", runs="other")
    before = set(Path("other/.cache").glob("*/*/files"))
    with pytest.raises(ClefkitError, match="spoiler failed in its trial"):
        build(sample, captioners=["@other/a"], post=["reader", "spoiler"])
    assert set(Path("other/.cache").glob("*/*/files")) == before


def test_a_served_run_that_is_fitted_again_gets_no_more_requests(sample):
    counts = []
    hints = "neighbours=2,backbone=test_resnet,backbone_weights=none"
    for trial in (False, True):
        with MockServer() as server:
            served = f"served:url={server.url},model=m,{hints}"
            first = clefkit.Recipe(data=sample, captioners=[served], split={"seed": 1})
            clefkit.build_run(first, name="first", runs=str(trial))
            second = clefkit.Recipe(data=sample, captioners=["@first"])
            clefkit.build_run(second, runs=str(trial), trial=trial)
            counts.append(len(server.calls))
    assert counts[0] == counts[1]


def test_a_server_is_asked_first_and_gets_no_more_requests(sample, calls):
    counts = []
    for trial in (False, True):
        with MockServer() as server:
            served = f"served:url={server.url},model=m"
            recipe = clefkit.Recipe(data=sample, captioners=["spy", served], ensemble="consensus")
            clefkit.build_run(recipe, runs=str(trial), trial=trial)
            counts.append(len(server.calls))
    assert counts[0] == counts[1]
    calls.clear()
    with MockServer() as server:
        server.answer = lambda _: error(401, "No key.")
        members = ["spy", f"served:url={server.url},model=m"]
        with pytest.raises(ClefkitError, match="401"):
            build(sample, captioners=members, ensemble="consensus")
    assert not calls
