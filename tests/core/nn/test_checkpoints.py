"""When checkpoints are written, what they hold, and what they need of the disk."""

import json
import shutil
import signal
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

from clefkit.nn.training import checkpoint, loop
from support.training import Regression, assert_same, batches, before_forward, fit_in, interrupting


@pytest.fixture
def fit(tmp_path, reporter):
    return partial(fit_in, tmp_path, reporter)


@pytest.fixture
def saves(monkeypatch):
    """The names in each checkpoint that is written."""
    saves = []

    def spy(tensors, *arguments, **options):
        saves.append(set(tensors))
        save_file(tensors, *arguments, **options)

    monkeypatch.setattr(checkpoint, "save_file", spy)
    return saves


def interrupted(fit, **options):
    with pytest.raises(KeyboardInterrupt):
        fit(Regression(crash_at=11), **options)
    (path,) = Path().rglob("checkpoint-1.safetensors")
    return path


@pytest.mark.parametrize(("seconds", "gap"), [(1, 120), (30, 600)])
def test_checkpoints_are_spaced_by_their_cost(fit, monkeypatch, seconds, gap):
    clock, gaps = SimpleNamespace(now=0, saved=0), []

    def save(*_):
        gaps.append(clock.now - clock.saved)
        clock.now = clock.saved = clock.now + seconds

    def take_a_minute(_):
        clock.now += 60

    monkeypatch.setattr(loop, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(loop, "save_checkpoint", save)
    fit(before_forward(Regression(), take_a_minute), epochs=8, patience=8)
    # A quick save is also made at each epoch's end, and any save when the training ends.
    assert set(gaps[1:-1]) == ({gap, 0} if seconds == 1 else {gap})


def test_a_checkpoint_holds_no_tensor_twice_and_in_the_end_only_the_best_weights(fit, saves):
    def tied(**options):
        model = Regression(noisy=False, **options)
        model.again = nn.Linear(18, 1)
        model.again.weight = model.layers[2].weight
        return model

    alone, resumed, worsening = tied(), tied(), batches(sign=-1)
    assert fit(alone, "alone", tune=worsening)["best_epoch"] == 1
    best_epoch, worse_epoch, _, end = saves
    assert {name.split("/")[0] for name in best_epoch} == {"model", "optimizer"}
    assert "model/again.weight" not in best_epoch
    assert ("best/layers.2.weight" in worse_epoch, "best/again.bias" in worse_epoch) == (1, 0)
    assert {name.split("/")[0] for name in end} == {"model"}
    for crash_at in (6, 6):
        with pytest.raises(KeyboardInterrupt):
            fit(tied(crash_at=crash_at), tune=worsening)
    fit(resumed, tune=worsening)
    assert_same(resumed.state_dict(), alone.state_dict())


def test_a_checkpoint_of_format_1_is_resumed(fit):
    alone, resumed = Regression(), Regression()
    facts = fit(alone, "alone")
    path = interrupted(fit)
    with safe_open(path, "pt") as file:
        meta = json.loads(file.metadata()["place"])
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    for name in Regression().state_dict():
        tensors.setdefault(f"best/{name}", tensors[f"model/{name}"].clone())
    meta = {"format": 1} | {key: meta[key] for key in ("history", "steps", "loss")}
    save_file(tensors, path, metadata={"place": json.dumps(meta)})
    assert (fit(resumed), resumed.steps) == (facts, 8)
    assert_same(resumed.state_dict(), alone.state_dict())


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="It needs Linux's list of maps.")
def test_a_resumed_checkpoint_is_not_left_memory_mapped(fit):
    path, maps = interrupted(fit).resolve(), []
    fit(before_forward(Regression(), lambda _: maps.append(Path("/proc/self/maps").read_text())))
    assert [str(path) in one for one in maps] == [False] * 8


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_during_evaluation_loses_no_step(fit, number):
    alone, resumed = Regression(), Regression()
    facts = fit(alone, "alone", tune=lambda: 1.0, epochs=1)
    with interrupting(number), pytest.raises(KeyboardInterrupt):
        fit(Regression(), tune=lambda: signal.raise_signal(number), epochs=1)
    assert (fit(resumed, tune=lambda: 1.0, epochs=1), resumed.steps) == (facts, 0)
    assert_same(resumed.state_dict(), alone.state_dict())


def test_the_files_of_a_killed_save_are_removed(fit):
    scratch, found = interrupted(fit).parent, []
    for name in (".clefkit-0123abcd.tmp/lock", ".clefkit-0123abcd.tmp/files/.tmpAb12Cd", "notes"):
        (scratch / name).parent.mkdir(exist_ok=True)
        (scratch / name).touch()
    fit(Regression(), after_epoch=lambda _: found.append(sorted(scratch.iterdir())))
    assert [path.name for path in found[-1]] == ["checkpoint-1.safetensors", "notes"]


@pytest.mark.parametrize(
    ("copies", "warning", "written"), [(1.1, "only one checkpoint", 2), (0, "no room", 0)]
)
def test_training_goes_on_when_the_disk_is_short_of_room(
    fit, reporter, saves, monkeypatch, copies, warning, written
):
    path = interrupted(fit)
    capacity = copies * path.stat().st_size

    def disk_usage(folder):
        used = path.stat().st_size if path.exists() else 0
        return SimpleNamespace(total=10**9, free=capacity - used)

    monkeypatch.setattr(shutil, "disk_usage", disk_usage)
    saves.clear()
    assert len(fit(Regression())["history"]) == 4
    assert warning in reporter.warnings[0]
    assert len(saves) == written
