"""`doctor` tries each device, and names what keeps torch or peft from working."""

import shutil

import pytest
import torch

import clefkit
from clefkit.api import UnavailableError
from clefkit.nn import best_device
from clefkit.nn.device import unusable_gpu
from support import write
from support.described_cards import describe_cards

# As c10/cuda/CUDAFunctions.cpp words them.
OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 12040). Please update"
NO_CARD = "No CUDA GPUs are available"


def raising(error):
    def fail(*args, **kwargs):
        raise error

    return fail


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)


def test_this_machines_device_works(cli):
    found = cli("doctor", "--json").json
    released = {"versions", "devices", "cores", "shared_memory", "disk", "extras", "problems"}
    assert (set(found["machine"]) >= released, found["needs"]) == (True, [])
    check = found["machine"]["device_checks"][0]
    assert (check["problem"], check["memory"] > 2**29) == (None, True)
    assert f"works, and precision=auto gives {check['precision']}" in cli("doctor").out


def test_each_card_is_tried_and_reported(cli, monkeypatch):
    describe_cards(monkeypatch, "T4", "P100", "H100")
    out = cli("doctor").out
    assert "T4, 15.0 GiB: works, and precision=auto gives fp16" in out
    assert "P100, 16.0 GiB: FAILS" in out
    assert "H100, 80.0 GiB: works, and precision=auto gives bf16" in out
    assert "no kernels for the P100, which is sm_60" in out


@pytest.mark.parametrize(
    ("name", "built_for", "remedy"),
    [
        ("P100", "sm_75 sm_80 compute_120", "build for CUDA 12.6"),
        ("V100", "sm_75 sm_80 compute_120", "build for CUDA 12.6"),
        ("RTX 5090", "sm_50 sm_90", "a newer torch"),
        ("RTX 5090", "sm_50 sm_90 compute_90", None),
        ("RTX 5090", "sm_100 sm_120", None),
        ("L4", "sm_80 sm_86 sm_90", None),
        ("H100", "sm_90a", None),
        ("P100", "sm_50 sm_60 sm_70", None),
        ("P100", "gfx90a gfx942", None),
    ],
)
def test_a_card_is_refused_only_if_torch_has_no_kernels(monkeypatch, name, built_for, remedy):
    describe_cards(monkeypatch, name, built_for=built_for)
    if remedy is None:
        assert best_device().type == "cuda"
    else:
        with pytest.raises(UnavailableError, match=f"no kernels for the {name}.*{remedy}"):
            best_device()


def test_a_build_on_such_a_card_stops_with_doctors_message(cli, sample, monkeypatch):
    describe_cards(monkeypatch, "P100")
    problem = clefkit.diagnose().machine.device_checks[0].problem
    tagger = "knn:backbone=test_resnet,weights=none,image_size=32"
    result = cli("run", "build", "--data", sample, "--tagger", tagger)
    assert (result.code, problem in " ".join(result.err.split())) == (1, True)


@pytest.mark.parametrize(
    ("convolution", "words"),
    [
        (raising(RuntimeError("CUDNN_STATUS_NOT_INITIALIZED")), "NOT_INITIALIZED). Reinstall"),
        (raising(RuntimeError("CUDA error: out of memory")), "Another process is using it"),
        (lambda *_: torch.zeros(8, 8, 1, 1), "it gave 0 in place of 4096"),
    ],
)
def test_a_failed_operation_is_explained(monkeypatch, convolution, words):
    describe_cards(monkeypatch, "T4")
    monkeypatch.setattr(torch.nn.functional, "conv2d", convolution)
    found = clefkit.diagnose().machine
    assert found.device_checks[0].precision is None
    assert any(words in problem for problem in found.problems)


@pytest.mark.usefixtures("no_gpu")
@pytest.mark.parametrize(
    ("cuda", "error", "words"),
    [
        ("13.0", OLD_DRIVER, "too old: it supports CUDA 12.4, and torch was built for CUDA 13.0"),
        ("13.0", NO_CARD, f"({NO_CARD}). Check the driver and the job's allocation"),
        (None, "", "built without CUDA"),
    ],
)
def test_a_gpu_that_torch_does_not_see_is_explained(monkeypatch, cuda, error, words):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(shutil, "which", lambda name: name)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.cuda, "init", raising(RuntimeError(error)))
    assert words in unusable_gpu()
    assert unusable_gpu() in clefkit.diagnose().machine.problems
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    assert not any("NVIDIA" in problem for problem in clefkit.diagnose().machine.problems)


@pytest.mark.usefixtures("no_gpu")
def test_a_containers_limit_counts_as_the_ram(monkeypatch):
    monkeypatch.setattr(
        "clefkit.doctor.machine._RAM_LIMITS", [write("v2", "max\n"), write("v1", "1000000\n")]
    )
    assert clefkit.diagnose().machine.device_checks[0].memory == 1_000_000


@pytest.mark.parametrize(("answer", "explained"), [("raise ImportError", True), ("print", False)])
def test_a_peft_that_refuses_the_installed_torchao_is_explained(
    monkeypatch, tmp_path, answer, explained
):
    """peft 0.21 raises this message, and 0.22 only warns."""
    write("site/torchao/__init__.py", "")
    write("site/peft/__init__.py", "")
    write("site/peft/import_utils.py", f"def is_torchao_available(): {answer}('Found 0.10.0')")
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    problems = " ".join(clefkit.diagnose().machine.problems)
    assert ("torchao" in problems) == explained
    assert ("Found 0.10.0). Upgrade peft, or uninstall torchao" in problems) == explained
