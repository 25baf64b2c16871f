"""The training loop, pooling and augmentation."""

import gc
import signal
import weakref
from functools import partial

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from torch.optim.optimizer import register_optimizer_step_post_hook

from clefkit.api import ClefkitError, TrainingOptions, UsageError
from clefkit.distributed.group import ProcessGroup, use_group
from clefkit.nn import Batches, FeatureMap, NonFiniteLogitsError, Pooling, augment, train
from clefkit.nn.training.batches import BatchSplitter
from clefkit.nn.training.loop import learning_rate
from clefkit.store.steps import StepCache
from support import build
from support.training import (
    Regression,
    assert_same,
    batches,
    before_forward,
    fit_in,
    interrupting,
    run_out_of_memory,
    with_outliers,
)


@pytest.fixture
def fit(tmp_path, reporter):
    return partial(fit_in, tmp_path, reporter)


def test_training_lowers_the_loss_despite_a_last_batch_of_one(fit):
    history = fit(Regression(), epochs=10)["history"]
    assert history[-1]["tune_loss"] < 0.7 * history[0]["tune_loss"]


def test_a_resumed_run_ends_with_the_same_weights(fit, reporter):
    alone, resumed = Regression(), Regression()
    facts = fit(alone, "alone")
    with pytest.raises(KeyboardInterrupt):
        fit(Regression(crash_at=11), "cut")
    assert fit(resumed, "cut") == facts
    assert (resumed.steps, "Resuming after epoch 2." in reporter.notes) == (8, True)
    torch.testing.assert_close(resumed.state_dict(), alone.state_dict(), rtol=0, atol=0)


def test_two_models_of_one_step_each_resume_from_their_own_checkpoint(tmp_path, reporter):
    def fit_both(key, crash_at=None):
        models = [Regression(), Regression(crash_at=crash_at)]

        def work(folder, step):
            for model, data in zip(models, (batches(), batches(sign=-1)), strict=True):
                options = TrainingOptions(epochs=3, batch_size=8)
                train(model, train=data, tune=data, options=options, seed=0, context=step)

        StepCache(tmp_path, reporter).run("fit", {"key": key}, work)
        return [model.state_dict() for model in models]

    with pytest.raises(KeyboardInterrupt):
        fit_both("cut", crash_at=10)
    torch.testing.assert_close(fit_both("cut"), fit_both("alone"), rtol=0, atol=0)


def test_early_stopping_restores_the_best_epoch(fit):
    model, opposite = Regression(noisy=False), batches(sign=-1)
    facts = fit(model, tune=opposite, epochs=20, patience=2)
    assert (facts["best_epoch"], len(facts["history"])) == (1, 3)
    loss = model(**opposite.load(list(range(33)))).item()
    assert loss == pytest.approx(facts["history"][0]["tune_loss"])


@pytest.mark.parametrize(("scores", "best"), [([0, 0, 0, 0, 0.2, 0.1, 0.1], 5), ([0] * 9, 9)])
def test_patience_waits_for_a_score_to_leave_zero(fit, scores, best):
    facts = fit(Regression(), tune=iter(scores).__next__, epochs=9, patience=2)
    assert (facts["best_epoch"], len(facts["history"])) == (best, len(scores))


def test_accumulation_gives_the_whole_batchs_step(fit):
    whole, in_parts = Regression(noisy=False), Regression(noisy=False)
    fit(whole, "whole")
    fit(in_parts, "parts", accumulate=3)
    assert in_parts.steps > whole.steps
    torch.testing.assert_close(in_parts.state_dict(), whole.state_dict())


def test_divergence_is_an_error(fit):
    with pytest.raises(ClefkitError, match="lower lr"):
        fit(Regression(noisy=False), lr=1e30)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_a_checkpoint_within_an_epoch(fit, reporter, number):
    alone = Regression()
    history = fit(alone, "alone")["history"]
    signalled = Regression()
    signalled.register_forward_hook(
        lambda model, *_: signal.raise_signal(number) if model.steps == 6 else None
    )
    with interrupting(number), pytest.raises(KeyboardInterrupt):
        fit(signalled)
    resumed = Regression()
    assert fit(resumed)["history"] == history
    assert "Resuming epoch 2 after step 2." in reporter.notes
    assert resumed.steps == alone.steps - 6
    torch.testing.assert_close(resumed.state_dict(), alone.state_dict(), rtol=0, atol=0)


def test_a_crash_loses_only_the_steps_since_the_last_timed_checkpoint(fit, monkeypatch):
    monkeypatch.setattr("clefkit.nn.training.loop._SECONDS_BETWEEN_CHECKPOINTS", 0)
    alone, resumed = Regression(), Regression()
    fit(alone, "alone")
    with pytest.raises(KeyboardInterrupt):
        fit(Regression(crash_at=8))
    fit(resumed)
    assert resumed.steps == alone.steps - 7
    torch.testing.assert_close(resumed.state_dict(), alone.state_dict(), rtol=0, atol=0)


def with_memory_for(max_images, noisy=False):
    return before_forward(Regression(noisy), lambda x: run_out_of_memory(len(x) > max_images))


def test_a_batch_that_does_not_fit_is_split_with_a_warning(fit, reporter):
    whole, split = Regression(noisy=False), with_memory_for(3)
    fit(whole, "whole")
    fit(split)
    torch.testing.assert_close(split.state_dict(), whole.state_dict(), rtol=1e-3, atol=1e-4)
    assert "parts of 2" in reporter.warnings[-1]


def test_micro_batches_shrink_to_one_image_unless_batch_norm_trains(fit, reporter):
    fit(with_memory_for(1), epochs=1)
    assert "parts of 1" in reporter.warnings[-1]
    with pytest.raises(ClefkitError, match="even with one image"):
        fit(with_memory_for(0), "hopeless")
    with pytest.raises(ClefkitError, match="even with 2 images"):
        fit(with_memory_for(1, noisy=True), "hopeless")


def test_a_resumed_run_keeps_the_micro_batch_size_that_fitted(fit, reporter):
    def short_of_memory_once(**options):
        model = Regression(**options)
        return before_forward(model, lambda x: run_out_of_memory(model.steps == 1 and len(x) > 4))

    alone, resumed = short_of_memory_once(), Regression()
    fit(alone, "alone")
    with pytest.raises(KeyboardInterrupt):
        fit(short_of_memory_once(crash_at=11))
    fit(resumed)
    assert "Resuming after epoch 1." in reporter.notes
    assert_same(resumed.state_dict(), alone.state_dict())


def test_one_image_at_a_time_is_refused_only_while_batch_norm_trains(fit):
    class FrozenNorm(Regression):
        def train(self, mode=True):
            super().train(mode).layers[2].eval()
            return self

    for key, options in {"batch": {"batch_size": 1}, "micro-batch": {"accumulate": 99}}.items():
        sizes = []
        model = before_forward(FrozenNorm(), lambda x, to=sizes: to.append(len(x)))
        fit(model, key, epochs=1, **options)
        assert sizes == [1] * 33
    with pytest.raises(UsageError, match=r"BatchNorm.*batch_size=1\. Raise it to 2,"):
        fit(Regression(), batch_size=1)


@pytest.mark.parametrize(("batch_norm", "sizes"), [(False, [1] * 8), (True, [2] * 4)])
def test_micro_batches_are_clamped_on_four_cards(reporter, batch_norm, sizes):
    four = ProcessGroup()
    four.world_size = 4
    with use_group(four):
        options = TrainingOptions(batch_size=32, accumulate=8)  # As in the recipe gpu-captions.
        splitter = BatchSplitter(Regression(batch_norm), options, reporter)
    assert [len(one) for one in splitter.micro_batches(list(range(32)))] == sizes


@pytest.mark.parametrize(("kind", "name"), [("taggers", "cnn"), ("captioners", "vit-gpt2")])
def test_too_small_a_batch_for_a_backbone_is_refused_before_its_download(
    sample, reporter, monkeypatch, kind, name
):
    monkeypatch.setattr("clefkit.nn.backbones.encoders.process_count", lambda: 4)
    spec = f"{name}:backbone=test_resnet,weights=required,freeze=false,batch_size=6"
    taggers, others = ([spec], {}) if kind == "taggers" else ([], {kind: [spec]})
    with pytest.raises(UsageError, match="Raise it to 8, use fewer processes"):
        build(sample, *taggers, reporter=reporter, **others)
    assert not any("Fetching" in note for note in reporter.notes)


def test_each_model_trains_at_its_precision_whatever_accelerate_was_told(fit, request):
    request.addfinalizer(partial(AcceleratorState._reset_state, reset_partial_state=True))
    Accelerator(cpu=True, mixed_precision="bf16")
    dtypes = {"fp16": torch.float16, "fp32": torch.float32, "bf16": torch.bfloat16}
    for precision, dtype in dtypes.items():
        model, seen = Regression(noisy=False), set()
        model.layers.register_forward_hook(lambda *call, to=seen: to.add(call[2].dtype))
        history = fit(model, precision, precision=precision, clip_norm=1)["history"]
        assert (seen, model.layers[0].weight.dtype) == ({dtype}, torch.float32)
        assert history[-1]["tune_loss"] < 0.8 * history[0]["tune_loss"]


def test_accelerates_variable_sets_the_precision_and_tune_runs_outside_autocast(fit, monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    seen = []

    def note(_=None):
        seen.append(torch.is_autocast_enabled(model.layers[0].weight.device.type))

    model = before_forward(Regression(), note)
    fit(model, tune=lambda: note() or 0.0, epochs=1)
    assert seen == [True] * 4 + [False]


def scaled_loss(factor, **options):
    model = Regression(**options)
    model.register_forward_hook(lambda _, inputs, loss: loss * factor)
    return model


def test_fp16_scales_small_gradients_up(fit):
    model = scaled_loss(1e-8, noisy=False)
    fit(model, precision="fp16", epochs=1)
    assert not model.layers[0].weight.cpu().equal(Regression().layers[0].weight)


def test_a_run_resumed_in_fp16_keeps_its_loss_scale(fit):
    alone, resumed = scaled_loss(10), scaled_loss(10)
    facts = fit(alone, "alone", precision="fp16")
    with pytest.raises(KeyboardInterrupt):
        fit(scaled_loss(10, crash_at=alone.steps - 5), precision="fp16")
    assert (fit(resumed, precision="fp16"), resumed.steps) == (facts, 8)
    assert_same(resumed.state_dict(), alone.state_dict())


def test_a_short_training_in_fp16_learns_although_its_first_gradients_overflow(fit):
    model = scaled_loss(1e4, noisy=False)
    fit(model, precision="fp16", epochs=1)
    assert not model.layers[0].weight.cpu().equal(Regression().layers[0].weight)


def test_fp16_leaves_out_the_batches_that_overflow_now_and_then(fit, reporter):
    # There are over 32 of them, each of which would halve the loss scale.
    model, data = Regression(), with_outliers(range(0, 320, 32))
    facts = fit(model, data=data, tune=with_outliers([0], 33), precision="fp16", epochs=5)
    first, *_, last = facts["history"]
    assert last["tune_loss"] < first["tune_loss"]
    assert last["train_loss"] < first["train_loss"]
    assert all(tensor.isfinite().all() for tensor in model.state_dict().values())
    assert "Epoch 1 left out the batches that overflow in fp16" in reporter.warnings[0]


def test_fp16_leaves_out_a_batch_that_overflows_in_sampling(fit, reporter):
    def overflow_once(_):
        if model.steps == 3 and not failed:
            failed.append(True)
            raise NonFiniteLogitsError

    failed = []
    model = before_forward(Regression(), overflow_once)
    fit(model, precision="fp16", epochs=2)
    assert failed
    assert len(set(reporter.warnings)) == 1


def test_overflow_that_lasts_ends_an_epoch_early(fit):
    model = Regression()
    with pytest.raises(ClefkitError, match="overflows in most batches"):
        fit(model, data=with_outliers(range(1000), 1000), precision="fp16")
    assert model.steps == 26
    with pytest.raises(ClefkitError, match="the loss is nan"):
        fit(Regression(), "tune", tune=with_outliers(range(33), 33), precision="fp16")


def test_overflow_in_fp16_is_never_silent(fit):
    with pytest.raises(ClefkitError, match=r"gradients overflow.*precision=fp32"):
        fit(scaled_loss(1e20), precision="fp16", epochs=10, patience=10)
    with pytest.raises(ClefkitError, match=r"overflows in most batches.*precision=fp32"):
        fit(scaled_loss(torch.inf), "infinite", precision="fp16")


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_all_that_training_holds_is_freed_without_the_garbage_collector(fit, request, precision):
    fit(Regression(), "first", epochs=1)  # Torch's imports on first use leave cycles of frames.
    request.addfinalizer(gc.enable)
    gc.disable()
    model, moments = Regression(), []

    def watch(optimizer, *_):
        states = optimizer.state.values()
        moments.extend(weakref.ref(one) for state in states for one in state.values())

    request.addfinalizer(register_optimizer_step_post_hook(watch).remove)
    fit(model, precision=precision, epochs=1)
    assert {one() for one in moments} == {None}
    assert {weight.grad for weight in model.parameters()} == {None}
    weights = [weakref.ref(weight) for weight in model.parameters()]
    del model
    assert {one() for one in weights} == {None}


def test_a_trained_model_in_a_reference_cycle_is_freed_when_its_fit_ends(
    tmp_path, reporter, request
):
    request.addfinalizer(gc.enable)
    gc.disable()
    weights = []

    def work(folder, step):
        model, options = Regression(), TrainingOptions(epochs=1)
        model.layers.cycle = [model.layers]
        weights.extend(weakref.ref(weight) for weight in model.parameters())
        train(model, train=batches(), tune=batches(), options=options, seed=0, context=step)

    StepCache(tmp_path, reporter).run("fit", {}, work)
    assert {one() for one in weights} == {None}


def test_a_score_can_choose_the_epoch_and_the_starting_weights_can_win(tmp_path, reporter):
    model, scores = Regression(), iter([0.5, 0.4, 0.3, 0.2, 0.1])

    def work(folder, step):
        options = TrainingOptions(batch_size=8, patience=1, min_epochs=3)
        arguments = {"options": options, "seed": 0, "context": step, "judge_start": True}
        train(model, train=batches(), tune=lambda: next(scores), **arguments)

    facts = StepCache(tmp_path, reporter).run("fit", {}, work).facts
    assert [epoch["tune_score"] for epoch in facts["history"]] == [0.5, 0.4, 0.3, 0.2]
    torch.testing.assert_close(model.state_dict(), Regression().state_dict(), rtol=0, atol=0)


def test_examples_of_similar_length_share_a_batch(tmp_path, reporter):
    plain, loaded = batches(64), []
    lengths = [position % 8 for position in range(64)]
    data = Batches(64, lambda at: loaded.append(at) or plain.load(at), lengths)

    def work(folder, step):
        options = TrainingOptions(batch_size=8, epochs=1)
        train(Regression(), train=data, tune=plain, options=options, seed=0, context=step)

    StepCache(tmp_path, reporter).run("fit", {}, work)
    assert sorted(position for batch in loaded for position in batch) == list(range(64))
    firsts = [lengths[batch[0]] for batch in loaded]
    assert [[lengths[at] for at in batch] for batch in loaded] == [[n] * 8 for n in firsts]
    assert firsts != sorted(firsts)


def test_the_learning_rate_warms_up_and_then_falls_linearly():
    options = TrainingOptions(lr=1, lr_decay=0.2, warmup_steps=2)
    rates = [learning_rate(options, step, 7) for step in range(7)]
    assert rates == pytest.approx([0.5, 1, 1, 0.8, 0.6, 0.4, 0.2])


def test_gem_lies_between_the_mean_and_the_maximum():
    features = FeatureMap(torch.tensor([[[1.0, 2.0, 6.0]]]), None)
    assert Pooling("mean")(features) == pytest.approx(3)
    assert Pooling("max")(features) == 6
    assert Pooling("gem", power=1.0)(features).item() == pytest.approx(3)
    assert Pooling("gem", power=3.0)(features).item() == pytest.approx(75 ** (1 / 3))
    assert Pooling("gem", power=500.0)(features).item() == pytest.approx(6, rel=0.01)


def test_gem_stays_finite_in_half_precision_and_on_zeros():
    grid = torch.tensor([[[0, 0], [300, 60_000]]], dtype=torch.float16, requires_grad=True)
    pooling = Pooling("gem", learn_power=True)
    pooled = pooling(FeatureMap(grid, None))
    pooled.sum().backward()
    assert all(value.isfinite().all() for value in (pooled, grid.grad, pooling.power.grad))


def test_augmentation_rotates_and_crops_each_image_differently():
    torch.manual_seed(0)
    ramp = torch.arange(32.0).expand(16, 3, 32, 32) + 100
    assert augment(ramp, rotate=0, crop=1) is ramp
    cropped = augment(ramp, rotate=0, crop=0.25)[:, 0, 16, 1:-1]
    spans = (cropped[:, -1] - cropped[:, 0]) / 29
    assert 0.5 <= spans.min() < 0.7 < 0.9 < spans.max() <= 1
    turned = augment(ramp, rotate=30, crop=1)[:, 0]
    sines = turned[:, 17, 16] - turned[:, 16, 16]
    assert -0.5 <= sines.min() < -0.2 < 0.2 < sines.max() <= 0.5
