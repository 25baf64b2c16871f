"""What the training loop logs."""

import pytest

from support.logging_plugins import curve, lines_of
from support.training import Regression, batches, fit_in


def logged(root):
    return lines_of(next(root.glob("fit/*/metrics.jsonl")))


@pytest.mark.parametrize("crash_at", [52, 60])
def test_a_resumed_training_logs_each_point_once(tmp_path, crash_at):
    options = {"data": batches(110), "batch_size": 2, "epochs": 2}
    fit_in(tmp_path / "whole", None, Regression(), **options)
    with pytest.raises(KeyboardInterrupt):
        fit_in(tmp_path / "cut", None, Regression(crash_at=crash_at), **options)
    fit_in(tmp_path / "cut", None, Regression(), **options)
    lines = logged(tmp_path / "cut")
    assert lines == logged(tmp_path / "whole")
    assert [step for step, _ in curve(lines, None, "batch_loss")] == [50, 55, 105, 110]


def test_the_loss_of_a_batch_is_its_mean(tmp_path):
    facts = fit_in(tmp_path, None, Regression(), batch_size=33, accumulate=3, epochs=1)
    expected = pytest.approx(facts["history"][0]["train_loss"])
    assert curve(logged(tmp_path), None, "batch_loss") == [(1, expected)]
