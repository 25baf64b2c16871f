"""Schedules, the backbone's rate, a plugin's own optimiser, and weight averaging."""

import signal
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from pydantic import ValidationError
from torch import nn
from torch.optim import lr_scheduler
from torch.optim.optimizer import register_optimizer_step_post_hook

from clefkit.api import ClefkitError, TrainingOptions, UsageError
from clefkit.nn import Backbone, train
from clefkit.nn.backbones.backbone import Architecture
from clefkit.nn.training.schedule import learning_rate, make_optimizer
from clefkit.store.reuse import Dependencies
from clefkit.store.steps import StepCache
from support.training import Regression, assert_same, batches, before_forward, interrupting

QUICK = {"batch_size": 8, "epochs": 4, "lr": 0.02}


@pytest.fixture
def fit(tmp_path, reporter):
    def fit(model, key="only", cls=TrainingOptions, tune=None, rehearsal=None, **options):
        settings = cls(**QUICK | options)

        def work(folder, step):
            splits = {"train": batches(), "tune": tune or batches()}
            train(model, **splits, options=settings, seed=0, context=step)

        first = rehearsal and SimpleNamespace(facts=rehearsal)
        depends = Dependencies(precision=settings.precision, rehearsal=first)
        return StepCache(tmp_path, reporter).run("fit", {"key": key}, work, depends).facts

    return fit


@pytest.fixture
def after_step():
    hooks = []
    yield lambda call: hooks.append(register_optimizer_step_post_hook(lambda one, *_: call(one)))
    for hook in hooks:
        hook.remove()


def with_backbone(**options):
    model = Regression(**options)
    model.backbone = model.layers[0]
    return model


def using(make):
    class Own(TrainingOptions):
        def make_optimizer(self, groups):
            return make(groups)

    return Own


class Counting(torch.optim.Optimizer):
    """Keeps plain numbers, nested tensors, and an estimate in its groups, as published ones do."""

    def __init__(self, groups):
        super().__init__(groups, {"scale": 1.0, "dtype": torch.float32})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["scale"] *= 0.9
            for weight in group["params"]:
                state = self.state[weight]
                state["count"] = state.get("count", 0) + 1
                state["last"] = [*state.get("last", [])[-1:], {0: weight.grad.sign()}]
                weight -= group["lr"] * group["scale"] / state["count"] * state["last"][0][0]


def test_a_plugins_own_field_of_the_same_name_wins(fit):
    class Own(TrainingOptions):
        ema: float = 0.9

    plain, stated, own = Regression(), Regression(), Regression()
    assert fit(plain, "plain") != fit(stated, "stated", ema=0.9) == fit(own, "own", Own)
    assert_same(own.state_dict(), stated.state_dict())


def test_the_cosine_schedule_is_torchs_after_the_warm_up():
    options = TrainingOptions(schedule="cosine", lr=2, lr_decay=0.1, warmup_steps=2)
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=2)
    theirs, expected = lr_scheduler.CosineAnnealingLR(optimizer, T_max=9, eta_min=0.2), [1, 2]
    for _ in range(10):
        expected += theirs.get_last_lr()
        optimizer.step()
        theirs.step()
    assert [learning_rate(options, step, 12) for step in range(12)] == pytest.approx(expected)


@pytest.mark.parametrize("patience", [1, 2])
def test_the_plateau_schedule_is_torchs(patience):
    options = TrainingOptions(schedule="plateau", lr=1, plateau_patience=patience)
    optimizer, history = torch.optim.SGD([torch.zeros(1)], lr=1), []
    theirs = lr_scheduler.ReduceLROnPlateau(
        optimizer, factor=0.5, patience=patience - 1, threshold=0, min_lr=options.lr_decay
    )
    for epoch, loss in enumerate([5, 4, 4, 3, 6, 5, 4, 2, 3, 3, 3, 3, 3, 3, 3, 3], start=1):
        history.append({"epoch": epoch, "tune_loss": loss})
        theirs.step(loss)
        assert learning_rate(options, epoch, 99, history) == optimizer.param_groups[0]["lr"]


def test_a_plateau_that_early_stopping_would_forestall_is_refused():
    with pytest.raises(ValidationError, match="raise it above plateau_patience=3"):
        TrainingOptions(schedule="plateau", plateau_patience=3)


def test_a_final_fit_lowers_the_rate_where_the_first_fit_did(fit, after_step):
    rates, first, final = [], with_backbone(), with_backbone()
    after_step(lambda optimizer: rates.append([one["lr"] for one in optimizer.param_groups]))
    options = {"schedule": "plateau", "backbone_lr": 0.002}
    facts = fit(first, "first", tune=iter([2, 1, 3, 4]).__next__, **options)
    fit(final, "final", rehearsal=facts, **options)
    expected = 2 * (8 * [[0.02, 0.002]] + 8 * [[0.01, 0.001]])
    torch.testing.assert_close(rates, expected, rtol=1e-9, atol=0)
    assert_same(final.state_dict(), first.state_dict())


def test_a_backbone_is_found_under_any_name_unless_it_is_frozen():
    described = Architecture(library="timm", name="", image_size=16, mean=[0], std=[1])
    model = nn.Sequential(Backbone(described, nn.Linear(2, 3)), nn.Linear(3, 1, bias=False))
    options = TrainingOptions(lr=1, backbone_lr=0.1)
    groups = make_optimizer(model, options).param_groups
    assert [(len(one["params"]), one["lr"]) for one in groups] == [(1, 1), (2, 0.1)]
    model[0].requires_grad_(False)
    for unsuited in (model, Regression()):
        with pytest.raises(UsageError, match="frozen, or it has none"):
            make_optimizer(unsuited, options)


def test_the_schedule_scales_the_rates_of_a_plugins_own_groups(fit, after_step):
    def make(groups):
        first, *rest = groups[0]["params"]
        return torch.optim.SGD([{"params": [first], "lr": 0.004}, groups[0] | {"params": rest}])

    rates = []
    after_step(lambda optimizer: rates.append([one["lr"] for one in optimizer.param_groups]))
    fit(Regression(), cls=using(make), lr_decay=0.5, epochs=1)
    assert rates[0] + rates[-1] == pytest.approx([0.004, 0.02, 0.002, 0.01])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda groups: torch.optim.SGD(groups[:1]), "leaves out 2 .* such as layers.0.weight"),
        (lambda groups: (torch.optim.SGD(groups), None), "the tuple .* one torch optimiser"),
    ],
)
def test_an_unusable_optimiser_is_refused(fit, make, message):
    with pytest.raises(ClefkitError, match=message):
        fit(with_backbone(), cls=using(make), backbone_lr=1)


def test_fp16_takes_a_step_with_an_optimiser_that_has_no_state(fit):
    model = Regression()
    fit(model, cls=using(torch.optim.SGD), precision="fp16", epochs=1, batch_size=33)
    assert not model.layers[0].weight.cpu().equal(Regression().layers[0].weight)


def test_the_average_is_evaluated_and_kept_but_not_trained_on(fit, after_step):
    def count_call(model, _):
        model.count += 1

    model, plain = Regression(), Regression()
    for one in (model, plain):
        one.register_buffer("count", torch.zeros(()))
        before_forward(one, partial(count_call, one))
        one.layers[0].bias.requires_grad_(False)
    expected, steps = {k: v.clone() for k, v in plain.state_dict().items()}, []
    after_step(lambda _: steps.append({k: v.clone() for k, v in plain.state_dict().items()}))
    fit(plain, "plain", tune=iter(range(4)).__next__)
    for step, weights in enumerate(steps):
        decay = min(0.5, (1 + step) / (10 + step))
        for name, weight in weights.items():
            counts = name.endswith(("count", "num_batches_tracked"))
            expected[name] = weight if counts else decay * expected[name] + (1 - decay) * weight
    facts = fit(model, ema=0.5)
    assert facts["best_epoch"] == 4
    torch.testing.assert_close(model.state_dict(), expected)
    loss = model(**batches().load(list(range(33)))).item()
    assert loss == pytest.approx(facts["history"][-1]["tune_loss"])


@pytest.mark.parametrize(
    "options",
    [
        {"ema": 0.9, "schedule": "cosine", "backbone_lr": 1e-3},
        {"schedule": "plateau", "tune": batches(sign=-1), "ema": 0.5},
        {"cls": using(partial(torch.optim.SGD, momentum=0.9))},
        {"cls": using(torch.optim.Adafactor)},
        {"cls": using(Counting), "backbone_lr": 1e-3},
    ],
)
def test_a_resumed_run_ends_with_the_same_weights(fit, options):
    alone, cut, resumed = (with_backbone() for _ in range(3))
    facts = fit(alone, "alone", **options)
    before_forward(cut, lambda _: signal.raise_signal(signal.SIGINT) if cut.steps == 9 else None)
    with interrupting(signal.SIGINT), pytest.raises(KeyboardInterrupt):
        fit(cut, **options)
    assert (fit(resumed, **options), resumed.steps) == (facts, 6)
    assert_same(resumed.state_dict(), alone.state_dict())


def test_a_signal_while_the_average_is_evaluated_saves_the_trained_weights(fit):
    alone, resumed = Regression(), Regression()
    fit(alone, "alone", tune=iter(range(4)).__next__, ema=0.9)
    with interrupting(signal.SIGINT), pytest.raises(KeyboardInterrupt):
        fit(Regression(), tune=lambda: signal.raise_signal(signal.SIGINT), ema=0.9)
    fit(resumed, tune=iter(range(4)).__next__, ema=0.9)
    assert_same(resumed.state_dict(), alone.state_dict())
