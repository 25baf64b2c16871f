"""What `precision` resolves to, and that a stored run keeps it."""

import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import timm
import torch
from torch import nn

import clefkit
from clefkit.api import TrainingOptions, UsageError
from clefkit.nn import Backbone, Batches, choose_precision, precision, train
from clefkit.store.reuse import Dependencies
from clefkit.store.steps import StepCache
from clefkit.tasks import TASKS
from support import Recorder, build
from support.cache import as_the_first_release, fit_ids

KNN = "knn:backbone=test_resnet,weights=none,image_size=32,neighbours=5"
CNN = "cnn:backbone=test_resnet,weights=none,image_size=32,epochs=1,hidden=none"
CARDS = {"P100": (6, 0), "T4": (7, 5), "A100": (8, 0)}


@pytest.fixture
def machine(monkeypatch):
    """Return a function that sets the machine: a card's name, `bf16 CPU` or `old CPU`."""
    monkeypatch.delenv("ACCELERATE_MIXED_PRECISION", raising=False)

    def use(name):
        device = torch.device("cuda" if name in CARDS else "cpu")
        monkeypatch.setattr(precision, "best_device", lambda: device)
        monkeypatch.setattr(precision, "device_name", lambda: name)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: CARDS[name])
        monkeypatch.setattr(precision, "cpu_has", lambda feature: "bf16" in name)

    return use


@pytest.fixture
def fast_cpu(machine, monkeypatch):
    """A CPU on which even a tiny model runs in bf16."""
    if torch.cuda.is_available():
        pytest.skip("A build would use the GPU.")
    machine("bf16 CPU")
    monkeypatch.setattr(precision, "_FEWEST_WEIGHTS_FOR_CPU_BF16", 0)


def network(name):
    with torch.device("meta"):
        return nn.Linear(40_000, 50_000) if name == "huge" else timm.create_model(name)


def resolve(part, model, stated, fitted=None, reporter=None):
    """Return the step in which a plugin with this option asks for the precision."""
    return StepCache(Path("cache").resolve(), reporter or Recorder()).run(
        "score" if fitted else "fit",
        {},
        lambda _, step: choose_precision(part, network(model), step),
        Dependencies(precision=stated, fitted=fitted),
    )


@pytest.mark.parametrize(
    ("device", "part", "model", "stated", "expected"),
    [
        ("A100", "features", "test_resnet", "auto", "bf16"),
        ("T4", "model", "resnet18", "auto", "fp16"),
        ("P100", "model", "resnet18", "auto", "fp32"),
        ("A100", "model", "resnet18", "fp32", "fp32"),
        ("old CPU", "features", "resnet18", "auto", "fp32"),
        ("old CPU", "features", "resnet18", "bf16", "bf16"),
        ("bf16 CPU", "features", "resnet18", "auto", "bf16"),
        ("bf16 CPU", "model", "resnet18", "auto", "bf16"),
        ("bf16 CPU", "model", "convnext_tiny", "auto", "bf16"),
        ("bf16 CPU", "model", "test_resnet", "auto", "fp32"),
        ("bf16 CPU", "model", "efficientnet_b3", "auto", "fp32"),
        ("bf16 CPU", "features", "efficientnet_b3", "auto", "bf16"),
        # A plugin without the option.
        ("bf16 CPU", "features", "resnet18", None, "fp32"),
        ("A100", "features", "resnet18", None, "fp32"),
        ("A100", "model", "resnet18", None, "bf16"),
    ],
)
def test_a_fit_resolves_says_and_records_it(
    machine, reporter, device, part, model, stated, expected
):
    machine(device)
    step = resolve(part, model, stated, reporter=reporter)
    assert (step.device, step.precision) == (device, {part: expected})
    assert reporter.notes[0].endswith(f"in {expected}, on {device}")


@pytest.mark.parametrize(("variable", "expected"), [("no", "fp32"), ("fp16", "fp16")])
def test_accelerates_variable_still_overrides_auto(machine, monkeypatch, variable, expected):
    machine("A100")
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", variable)
    assert resolve("model", "resnet18", "auto").precision == {"model": expected}


def test_bf16_is_refused_on_a_card_without_it(machine):
    machine("T4")
    with pytest.raises(UsageError, match="T4 has no bf16"):
        resolve("model", "resnet18", "bf16")


@pytest.mark.parametrize(
    ("fitted_on", "device", "model", "expected", "warns"),
    [
        ("T4", "A100", "resnet18", "fp16", False),
        ("old CPU", "A100", "resnet18", "fp32", False),
        ("A100", "bf16 CPU", "resnet18", "bf16", False),
        ("A100", "old CPU", "resnet18", "fp32", True),
        ("T4", "bf16 CPU", "resnet18", "fp32", True),
        ("A100", "T4", "resnet18", "fp32", True),
        ("A100", "T4", "huge", "fp16", True),
    ],
)
def test_prediction_keeps_the_fits_precision_or_warns(
    machine, fitted_on, device, model, expected, warns
):
    machine(fitted_on)
    fitted = resolve("model", model, "auto")
    machine(device)
    step = resolve("model", model, "auto", fitted)
    assert (step.precision, bool(step.warnings)) == ({"model": expected}, warns)


@pytest.mark.parametrize(("device", "expected"), [("A100", "bf16"), ("T4", "fp16")])
def test_a_large_model_of_the_first_release_fits_the_card(machine, device, expected):
    machine(device)
    fitted = replace(resolve("model", "huge", "auto"), precision={})
    step = resolve("model", "huge", "auto", fitted)
    assert (step.precision, bool(step.warnings)) == ({"model": expected}, expected == "fp16")


def test_a_gpu_that_torch_cannot_use_is_reported(machine, monkeypatch):
    machine("old CPU")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(shutil, "which", lambda tool: f"/usr/bin/{tool}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert "torch sees no GPU" in resolve("model", "resnet18", "auto").warnings[0]
    shutil.rmtree("cache")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert resolve("model", "resnet18", "auto").warnings == []


def index_of(run):
    folder = Path("runs/.cache/fit", run.manifest.stages[0].fit_key, "files/model")
    return np.load(folder / "neighbours.npz")["vectors"]


def test_features_are_cached_apart_for_each_precision(sample, fast_cpu, cli):
    fast, exact = (build(sample, KNN + option) for option in ("", ",precision=fp32"))
    assert [run.manifest.stages[0].precision["features"] for run in (fast, exact)] == [
        "bf16",
        "fp32",
    ]
    assert 1e-4 < np.abs(index_of(fast) - index_of(exact)).max() < 0.2
    assert "precision on bf16 CPU: features=bf16" in cli("run", "show", fast.name).out
    printed = cli("run", "build", "--data", sample, "--tagger", KNN).out
    assert "Fitted on bf16 CPU: frozen features in bf16." in printed


def test_a_fit_of_the_first_release_is_found_and_predicts_in_fp32(sample, fast_cpu, machine):
    machine("old CPU")
    before = build(sample, KNN)
    as_the_first_release()
    shutil.rmtree("runs/.cache/score")
    features = set(Path("runs/.cache/shared-features").glob("*/"))
    machine("bf16 CPU")
    reporter = Recorder()
    after = build(sample, KNN, reporter=reporter)
    assert fit_ids(after) == fit_ids(before)
    assert set(Path("runs/.cache/shared-features").glob("*/")) == features
    assert (after.scores.scores, reporter.warnings) == (before.scores.scores, [])


def test_train_applies_auto_whether_or_not_the_plugin_has_asked_for_it(sample, fast_cpu):
    def fit(_, step):
        split = Batches(4, lambda at: {"inputs": torch.ones(len(at), 2)})
        train(
            Mean(2, 1),
            train=split,
            tune=split,
            options=TrainingOptions(epochs=1),
            seed=0,
            context=step,
        )

    class Mean(nn.Linear):
        def forward(self, inputs):
            return super().forward(inputs).mean()

    cache = StepCache(Path("cache").resolve(), Recorder())
    own = cache.run("fit", {}, fit, Dependencies(precision="auto"))
    bundled = build(sample, CNN).manifest.stages[0]
    assert own.precision == bundled.precision == {"model": "bf16"}


def test_a_plugin_keeps_its_own_option_of_that_name(sample, install, fast_cpu):
    source = """
from clefkit.api import hookimpl
from clefkit_plugins.taggers.knn import Knn

class Mine(Knn):
    name = "mine"
    precision: int = 16

@hookimpl
def clefkit_plugins():
    return [Mine]
"""
    install("mine", "mine", source)
    (stage,) = build(sample, KNN.replace("knn", "mine")).manifest.stages
    assert (stage.options["precision"], stage.precision) == (16, {"features": "fp32"})


def test_a_fine_tuned_tagger_is_loaded_once_for_all_parts(sample, monkeypatch):
    run = build(sample, CNN)
    traits = TASKS["concepts"]
    monkeypatch.setitem(TASKS, "concepts", replace(traits, images_per_part=7))
    loads, load = [], Backbone.load
    monkeypatch.setattr(Backbone, "load", lambda folder: loads.append(folder) or load(folder))
    clefkit.predict(run, sample / "test", out="again.csv")
    assert len(loads) == 1
    assert Path("again.csv").read_bytes() == (run.folder / "submission.csv").read_bytes()


@pytest.mark.parametrize("has_amx", [False, True])
def test_the_cpus_features_are_found_with_the_calls_of_torch_2_10(monkeypatch, has_amx):
    cpu = SimpleNamespace(
        _is_avx512_bf16_supported=lambda: True, _is_amx_tile_supported=lambda: has_amx
    )
    monkeypatch.setattr(precision, "torch", SimpleNamespace(cpu=cpu))
    assert (precision.cpu_has("avx512_bf16"), precision.cpu_has("amx_bf16")) == (True, has_amx)
