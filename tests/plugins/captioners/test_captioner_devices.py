"""How the neural captioners use a device: precision, batches, loading, and several processes."""

import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.nn import functional

import clefkit
from clefkit.distributed.group import ProcessGroup, use_group
from clefkit.nn import FeatureMap, autocast, best_device
from clefkit.nn.captioner import encoder
from clefkit.nn.rewards import training
from clefkit.nn.rewards.scorers import Scorers
from clefkit.store.step_context import StepContext
from clefkit.tasks import TASKS
from clefkit_plugins.captioners.cnn_rnn import CnnRnn
from clefkit_plugins.captioners.cnn_rnn_network import Gru
from support import build, rows
from support.captioning import in_a_step
from support.neural_captioners import CaptionerHarness

GRU = "cnn-rnn:backbone=test_resnet,weights=none,image_size=32,epochs=1,hidden=8,embedding=8"


@pytest.fixture(scope="module")
def harness(tmp_path_factory):
    return CaptionerHarness(tmp_path_factory.mktemp("captioners"))


@pytest.fixture
def logit_dtypes(monkeypatch):
    """The dtypes of the GRU decoder's logits, token by token. Its trial on loading is in fp32."""
    seen, run = set(), Gru._run_gru

    def spy(*arguments):
        logits, state = run(*arguments)
        if logits.shape[1] == 1:
            seen.add(logits.dtype)
        return logits, state

    monkeypatch.setattr(Gru, "_run_gru", spy)
    return seen


@pytest.mark.parametrize("family", ["gru", "gpt2"])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_gives_the_captions_and_leaves_the_caller_out(harness, family, precision):
    run, images = harness.converged(family), harness.data.tune
    plugin = run.plugin.model_copy(update={"beams": 3})

    def caption(context):
        found = plugin.caption(images, run.folder, context)
        return [(best, torch.is_autocast_enabled(best_device().type)) for best, *_ in found]

    assert in_a_step(caption, precision=precision) == [(one.caption, False) for one in images]


def test_a_run_predicts_at_its_fitted_precision_and_loads_once_a_split(
    sample, logit_dtypes, monkeypatch
):
    loads, load = [], CnnRnn._load_model
    monkeypatch.setattr(CnnRnn, "_load_model", lambda *given: loads.append(1) or load(*given))
    monkeypatch.setitem(TASKS, "captions", replace(TASKS["captions"], images_per_part=32))
    spec = f"{GRU},max_tokens=4,train_tokens=4,stop_on=rouge1,precision=bf16"
    run = build(sample, captioners=[spec])
    assert run.manifest.stages[0].precision == {"features": "bf16", "model": "bf16"}
    assert len(list(Path("runs/.cache/predict").glob("*/step.json"))) > 6
    assert len(loads) == 3  # For tune, valid and test.
    logit_dtypes.clear()
    shutil.rmtree("runs/.cache/predict")
    clefkit.predict(run, sample / "test", out="again.csv")
    assert rows("again.csv") == rows(run.folder / "submission.csv")
    assert logit_dtypes == {torch.bfloat16}


def test_cached_patches_are_fp32_and_each_precision_has_its_own(harness, monkeypatch):
    vit = {"backbone": "test_vit", "image_size": 64, "pool_to": 2}
    model, keys, shared = harness.fit("gpt2", **vit).model(), [], StepContext.shared

    def spy(context, kind, key, work):
        keys.append({name: value for name, value in key["key"].items() if name != "backbone"})
        return shared(context, kind, key, work)

    def patches(context):
        return model.encoder.loader(harness.images[:2], context)([0, 1])["inputs"]

    monkeypatch.setattr(StepContext, "shared", spy)
    exact, rounded = (in_a_step(patches, precision=name) for name in ("fp32", "bf16"))
    assert keys == [
        {"pool_to": 2, "dtype": "torch.float32"},
        {"pool_to": 2, "dtype": "torch.bfloat16"},
    ]
    assert not torch.equal(rounded, exact)
    torch.testing.assert_close(rounded, exact, atol=0.1, rtol=0)


def test_a_reward_is_measured_in_fp32(harness, monkeypatch):
    def judge(metric, corpus, reporter):
        one = torch.ones(1, 1, device=best_device())
        return lambda evaluation: [(one @ (one / 3)).item()]

    metric = in_a_step(lambda context: context.metric("rouge1"))
    monkeypatch.setattr(type(metric), "judge", judge)
    scorers = in_a_step(partial(Scorers, ["rouge1"], harness.data))
    with autocast(torch.float16):
        value = scorers.score(["rouge1"], harness.images[:1], ["a"]).item()
    assert value == pytest.approx(1 / 3, abs=1e-7)


@pytest.mark.parametrize("options", [{"beams": 3}, {"top_p": 0.99, "temperature": 3}])
def test_captions_are_the_same_after_a_batch_runs_out_of_memory(harness, monkeypatch, options):
    run, sizes, stepper = harness.converged("gru"), [], Gru.stepper
    expected = harness.caption(run, candidates=2, **options)

    def small_device(decoder, memory):
        sizes.append(len(memory))
        if len(memory) > 3:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return stepper(decoder, memory)

    monkeypatch.setattr(Gru, "stepper", small_device)
    assert harness.caption(run, candidates=2, **options) == expected
    assert sizes == [6, 3, 3]


class SecondOfTwo(ProcessGroup):
    rank, world_size = 1, 2

    def all_gather(self, value):
        self.sent = value
        return [["wrong"] * 3, value]


def test_each_process_decodes_its_share_of_tune_from_features_cached_before(harness, monkeypatch):
    group, scores = SecondOfTwo(), []

    def train(loss, *, tune, **_):
        loss.eval()
        with use_group(group), monkeypatch.context() as patch:
            patch.setattr(StepContext, "shared", lambda *_: pytest.fail("It computed features."))
            scores.append(tune())

    start = harness.converged("gru")
    monkeypatch.setattr(training, "train", train)
    harness.fit("gru", init=start, stop_on="rouge1")
    assert group.sent == [one.caption for one in harness.data.tune[3:]]
    assert scores == [{"score": 0.5}]


@pytest.mark.parametrize(("length", "side"), [(16, 3), (7, 4), (14, 4), (24, 5), (16, 4)])
def test_mps_pools_a_grid_that_is_not_divisible_to_the_same_values(monkeypatch, length, side):
    features = FeatureMap(torch.randn(2, 3, length**2), None)
    expected = encoder._to_vectors(features, CnnRnn(pool_to=side))
    pool = functional.adaptive_avg_pool2d

    def as_on_mps(grid, size):
        assert grid.shape[-1] % size == 0, "input sizes must be divisible by output sizes"
        return pool(grid, size)

    monkeypatch.setattr(functional, "adaptive_avg_pool2d", as_on_mps)
    monkeypatch.setattr(encoder, "best_device", lambda: torch.device("mps"))
    torch.testing.assert_close(encoder._to_vectors(features, CnnRnn(pool_to=side)), expected)
