"""The training loop, pooling and augmentation."""

import signal

import pytest
import torch
from torch import nn

from clefkit.api import ClefkitError, TrainingOptions
from clefkit.nn import Batches, FeatureMap, Pooling, augment, train
from clefkit.nn.training.loop import learning_rate
from clefkit.store.steps import StepCache


class Regression(nn.Module):
    def __init__(self, noisy=True, crash_at=None):
        super().__init__()
        torch.manual_seed(0)
        noise = [nn.BatchNorm1d(18), nn.Dropout(0.3)] if noisy else []
        self.layers = nn.Sequential(nn.Conv2d(3, 2, 2), nn.Flatten(), *noise, nn.Linear(18, 1))
        self.to(memory_format=torch.channels_last)
        self.steps, self.crash_at = 0, crash_at

    def forward(self, x, y):
        self.steps += self.training
        if self.steps == self.crash_at:
            raise KeyboardInterrupt
        return (self.layers(x)[:, 0] - y).square().mean()


def batches(size=33, sign=1):
    x = torch.randn(size, 3, 4, 4, generator=torch.Generator().manual_seed(1))
    return Batches(size, lambda at: {"x": x[at], "y": sign * x[at].mean((1, 2, 3)) * 9})


@pytest.fixture
def fit(tmp_path, reporter):
    def fit(model, key="only", tune=None, **options):
        settings = TrainingOptions(**{"batch_size": 8, "epochs": 4, "lr": 0.02} | options)

        def work(folder, step):
            tuning = tune or batches()
            train(model, train=batches(), tune=tuning, options=settings, seed=0, context=step)

        return StepCache(tmp_path, reporter).run("fit", {"key": key}, work).facts

    return fit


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
    before = signal.signal(number, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            fit(signalled)
    finally:
        signal.signal(number, before)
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


def with_memory_for(max_images):
    def check(model, arguments, inputs):
        if len(inputs["x"]) > max_images:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    model = Regression(noisy=False)
    model.register_forward_pre_hook(check, with_kwargs=True)
    return model


def test_a_batch_that_does_not_fit_is_split_with_a_warning(fit, reporter):
    whole, split = Regression(noisy=False), with_memory_for(3)
    fit(whole, "whole")
    fit(split)
    torch.testing.assert_close(split.state_dict(), whole.state_dict(), rtol=1e-3, atol=1e-4)
    assert "parts of 2" in reporter.warnings[-1]
    with pytest.raises(ClefkitError, match="even on 2 images"):
        fit(with_memory_for(1), "hopeless")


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
