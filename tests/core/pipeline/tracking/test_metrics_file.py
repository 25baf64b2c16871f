"""`metrics.jsonl` can be read during a build, and is whole in the finished run."""

import math
from pathlib import Path

import pytest

from clefkit.api import ClefkitError
from support import build, logging_plugins
from support.logging_plugins import curve, interrupt, lines_of

LIVE = Path("runs/.cache/running/mine/metrics.jsonl")
WHOLE = [(1, 1), (2, 2), (3, 3), (4, 4)]
CNN = "cnn:backbone=test_resnet,weights=none,image_size=32,freeze=true,epochs=2,lr=0.01"


def metrics_of(run):
    return lines_of(run.folder / "metrics.jsonl")


def test_it_is_readable_while_a_fit_runs_and_the_build_says_where(sample, hooks, reporter):
    seen = []
    hooks[3] = lambda _: seen.extend(lines_of(LIVE))
    build(sample, "counting", name="mine", reporter=reporter)
    assert curve(seen, "counting", "loss") == WHOLE[:3]
    assert sum(str(LIVE.resolve()) in note for note in reporter.notes) == 1
    assert not LIVE.parent.exists()
    assert not list(Path("runs/.cache").glob("*/*.metrics"))


def test_each_member_has_its_curve_and_a_reused_fit_gives_the_same_file(sample, hooks):
    run = build(sample, "counting", ensemble="union", members=2, name="first")
    lines = metrics_of(run)
    assert {line["format"] for line in lines} == {1}
    assert curve(lines, "counting #1", "loss") == WHOLE
    assert curve(lines, "counting #2", "loss") == [(1, 11), (2, 12), (3, 13), (4, 14)]
    assert curve(lines, None, "valid/f1") == [(None, run.scores.scores["f1"])]
    assert curve(lines, "counting #2", "tune/f1") == [(None, run.scores.stages[1].tune["f1"])]
    hooks[1] = interrupt
    assert metrics_of(build(sample, "counting", ensemble="union", members=2, name="again")) == lines
    assert curve(metrics_of(build(sample, "counting")), "counting", "loss") == WHOLE


@pytest.mark.parametrize(
    ("saves", "values"), [(True, [1, 2, 103, 104]), (False, [101, 102, 103, 104])]
)
def test_a_resumed_fit_keeps_what_came_before_its_checkpoint(
    sample, hooks, monkeypatch, saves, values
):
    def crash(context):
        context.log_metrics({"loss": 0}, step=9)
        raise KeyboardInterrupt

    hooks[3] = crash
    with pytest.raises(KeyboardInterrupt):
        build(sample, f"counting:saves={saves}", name="mine")
    assert curve(lines_of(LIVE), "counting", "loss")[:3] == WHOLE[:3]
    with next(Path("runs/.cache/fit").glob("*.metrics")).open("a") as file:
        file.write('{"format": 1, "na')
    monkeypatch.setattr(logging_plugins, "OFFSETS", [100])
    run = build(sample, f"counting:saves={saves}", name="mine")
    assert curve(metrics_of(run), "counting", "loss") == list(enumerate(values, start=1))


def test_a_fit_with_no_checkpoint_forgets_every_earlier_curve(sample, hooks):
    hooks |= {1: lambda context: context.log_metrics({"old": 1}, step=1), 3: interrupt}
    with pytest.raises(KeyboardInterrupt):
        build(sample, "counting:saves=false")
    assert not curve(metrics_of(build(sample, "counting:saves=false")), "counting", "old")


def test_what_json_lacks_is_null_and_the_last_value_of_a_step_wins(sample, hooks):
    odd = {"nan": math.nan, 'in\n"f"': -math.inf, "loss": 7}
    hooks[4] = lambda context: context.log_metrics(odd, step=4)
    lines = metrics_of(build(sample, "counting"))
    assert [curve(lines, "counting", name) for name in odd] == [
        [(4, None)],
        [(4, None)],
        [*WHOLE[:3], (4, 7)],
    ]


@pytest.mark.parametrize(("value", "step"), [("high", 1), ([1, 2], 1), (1, 0.5)])
def test_a_value_that_is_no_number_gets_a_plain_message(sample, hooks, value, step):
    hooks[1] = lambda context: context.log_metrics({"x": value}, step=step)
    with pytest.raises(ClefkitError, match="log_metrics takes numbers"):
        build(sample, "counting")


def test_shared_work_gives_its_curve_to_every_fit_that_uses_it(sample, hooks):
    def work(folder, context):
        context.log_metrics({"warm_up": 5}, step=1)

    for seed in (0, 1):
        hooks[1] = lambda context: context.shared("warm-up", {}, work)
        run = build(sample, f"counting:seed={seed}")
        assert curve(metrics_of(run), "counting", "warm_up") == [(1, 5)]


def test_further_fits_of_a_stage_have_their_own_curves(sample, toys):
    post = ["reader:drafts=cross-fitted,draft_folds=2"]
    run = build(sample, captioners=["sizing"], post=post, split={"final": True})
    sizes = {one["stage"]: one["value"] for one in metrics_of(run) if one["name"] == "images"}
    assert list(sizes) == ["sizing", "sizing (fit 2)", "sizing (fit 3)", "sizing (final)"]
    assert sizes["sizing (fit 2)"] + sizes["sizing (fit 3)"] == sizes["sizing"]
    assert sizes["sizing (final)"] > sizes["sizing"]


def test_a_live_file_that_cannot_be_written_loses_nothing(sample, reporter):
    LIVE.parents[2].mkdir(parents=True)
    LIVE.parents[1].touch()
    run = build(sample, "counting", name="mine", reporter=reporter)
    assert sum("cannot be written" in warning for warning in reporter.warnings) == 1
    assert curve(metrics_of(run), "counting", "loss") == WHOLE


def test_a_damaged_curve_in_the_cache_is_a_warning(sample, reporter):
    build(sample, "counting")
    (stored,) = Path("runs/.cache/fit").glob("*/metrics.jsonl")
    stored.write_bytes(stored.read_bytes()[:-9])
    assert (
        curve(metrics_of(build(sample, "counting", reporter=reporter)), "counting", "loss")
        == WHOLE[:3]
    )
    assert any("damaged at line 4" in warning for warning in reporter.warnings)


def test_the_loop_logs_its_epochs_and_steps(sample):
    run = build(sample, CNN)
    lines, history = metrics_of(run), run.manifest.stages[0].facts["history"]
    for name in ("train_loss", "tune_loss"):
        assert curve(lines, "cnn", name) == [(one["epoch"], one[name]) for one in history]
    (first, high), (second, low) = curve(lines, "cnn", "lr")
    assert (second, 0 < low < high <= 0.01) == (2 * first, True)
    assert [step for step, _ in curve(lines, "cnn", "batch_loss")] == [first, second]
