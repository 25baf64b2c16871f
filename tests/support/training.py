"""A tiny model and data for the tests of the training loop."""

import signal
from contextlib import contextmanager

import torch
from torch import nn

from clefkit.api import Reporter, TrainingOptions
from clefkit.nn import Batches, train
from clefkit.store.reuse import Dependencies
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


def with_outliers(positions, size=320):
    """Return batches in which these examples overflow in fp16, and in no wider format."""
    x = torch.randn(size, 3, 4, 4, generator=torch.Generator().manual_seed(1))
    y = x.mean((1, 2, 3)) * 9
    x[positions] *= 1e6
    return Batches(size, lambda at: {"x": x[at], "y": y[at]})


def fit_in(root, reporter, model, key="only", data=None, tune=None, after_epoch=None, **options):
    """Train as a plugin's `fit` would, and return the recorded facts."""
    settings = TrainingOptions(**{"batch_size": 8, "epochs": 4, "lr": 0.02} | options)

    def work(folder, step):
        splits = {"train": data or batches(), "tune": tune or batches()}
        train(model, **splits, options=settings, seed=0, context=step, after_epoch=after_epoch)

    depends = Dependencies(precision=settings.precision)
    return StepCache(root, reporter or Reporter()).run("fit", {"key": key}, work, depends).facts


def before_forward(model, hook):
    """Call `hook(x)` before each forward pass in training mode."""
    model.register_forward_pre_hook(
        lambda model, _, inputs: hook(inputs["x"]) if model.training else None, with_kwargs=True
    )
    return model


def run_out_of_memory(condition=True):
    if condition:
        raise torch.OutOfMemoryError("CUDA out of memory.")


@contextmanager
def interrupting(number):
    """Have a signal raise KeyboardInterrupt, rather than end the test's process."""
    before = signal.signal(number, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(number, before)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
