"""Several processes, several nodes, and builds that are killed."""

import os
import socket
import subprocess
import sys
from collections import Counter
from datetime import timedelta
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file

import clefkit
from clefkit.api import ClefkitError, Reporter, UsageError
from clefkit.distributed import launch, torchrun
from support import TESTS, python, rows, write
from support.spy_plugins import CAPTIONER, TAGGER, TINY

BOTH_TASKS = f"""
import atexit
import sys
import clefkit
from clefkit import Recipe
from support.spy_plugins import trace_threads

atexit.register(trace_threads)  # Registered first, so it runs last.
clefkit.build_run(Recipe(data=sys.argv[1], taggers=["{TAGGER}"]), name="concepts")
clefkit.build_run(Recipe(data=sys.argv[1], captioners=["{CAPTIONER}"]), name="captions")
"""


@pytest.fixture(autouse=True)
def _spies(install, tmp_path, monkeypatch):
    install("spies", "support.spy_plugins")
    clefkit.list_plugins()
    monkeypatch.setenv("SPY_SMALL_PARTS", "1")  # For other processes only.
    paths = [tmp_path / "site", TESTS, os.environ.get("PYTHONPATH", "")]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, paths)))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    if sys.platform == "linux":
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


def traces(name):
    return [Path(f"{name}-{rank}.trace").read_text().split() for rank in (0, 1)]


def assert_shared_work(task):
    first, second = traces(f"{task}-weights")
    assert first == second != []
    predicted = Counter(image_id for ids in traces(f"{task}-rows") for image_id in ids)
    assert (len(predicted), set(predicted.values())) == (48 + 120 + 80, {1})
    run = clefkit.open_run(task)
    assert len(rows(run.folder / "submission.csv")) == 80
    assert clefkit.validate(run.upload).valid
    history = run.manifest.stages[0].facts["history"]
    assert history[1]["train_loss"] < history[0]["train_loss"]


@pytest.mark.parametrize(
    ("task", "flag", "spec"),
    [("concepts", "--tagger", TAGGER), ("captions", "--captioner", CAPTIONER)],
    ids=["tagger", "captioner"],
)
def test_two_processes_keep_in_step_and_write_each_row_once(sample, cli, task, flag, spec):
    result = cli(
        "run", "build", "--data", sample, flag, spec, "--devices", 2, "--name", task, "--json"
    )
    assert result.code == 0, result.out
    assert result.json["name"] == task
    assert result.err.count("epoch 2/2") == 1
    assert_shared_work(task)


def test_two_nodes_keep_in_step_write_each_row_once_and_leave_no_gloo_thread(sample):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    rendezvous = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    script = write("both.py", BOTH_TASKS)
    nodes = [
        subprocess.Popen([*torchrun, *rendezvous, f"--node-rank={rank}", script, sample])
        for rank in (0, 1)
    ]
    try:
        assert [node.wait(900) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()
    assert_shared_work("concepts")
    assert_shared_work("captions")
    if sys.platform == "linux":
        # A gloo thread that outlives the interpreter aborts a finished build, on a busy machine.
        for names in traces("threads"):
            assert names
            assert [name for name in names if "gloo" in name] == []


def test_two_processes_learn_and_predict_what_one_does(sample):
    def head(runs, devices):
        recipe = clefkit.Recipe(data=sample, taggers=[f"{TAGGER},freeze=true,dropout=0,lr=1e-4"])
        run = clefkit.build_run(recipe, runs=runs, devices=devices)
        return run, load_file(next(Path(runs).rglob("head.safetensors")))

    (run, alone), (_, together) = head("one", 1), head("two", 2)
    torch.testing.assert_close(together, alone, rtol=1e-3, atol=2e-5)
    shared = clefkit.predict(run, sample / "test", out="out.zip", devices=2)
    assert Path("out.zip").read_bytes() == run.upload.read_bytes()
    assert shared == clefkit.predict(run, sample / "test")


def test_the_cause_of_a_failure_in_one_process_is_shown(tmp_path, sample):
    with pytest.raises(ClefkitError, match=r"^\S+ has no training concepts"):
        clefkit.build_run(clefkit.Recipe(data=tmp_path, taggers=["frequent"]), devices=2)
    with pytest.raises(ClefkitError, match=r"RuntimeError: a bug in process 1"):
        clefkit.build_run(clefkit.Recipe(data=sample, taggers=["buggy"]), devices=2)
    orphan = psutil.Process(int(Path("orphan-1.trace").read_text()))
    assert orphan.status() != psutil.STATUS_ZOMBIE  # The error did not wait for its end.
    orphan.kill()


def test_torchrun_gives_the_processes_minutes_to_save(monkeypatch):
    from torch.distributed.launcher.api import LaunchConfig

    def start(command, env, **options):
        monkeypatch.setattr(os, "environ", env)
        raise InterruptedError

    monkeypatch.setattr(subprocess, "Popen", start)
    with pytest.raises(InterruptedError):
        launch.launch(2, print, {}, Reporter())
    config = LaunchConfig(min_nodes=1, max_nodes=1, nproc_per_node=2)
    if not hasattr(config, "shutdown_timeout"):
        pytest.skip("This torch always kills after 30 seconds.")
    assert config.shutdown_timeout == 600


@pytest.mark.parametrize(("has_nccl", "backend"), [(True, "nccl"), (False, "gloo")])
def test_cards_use_gloo_where_torch_has_no_nccl(monkeypatch, has_nccl, backend):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: has_nccl)
    assert torchrun._backend() == backend


def test_a_step_waits_ten_minutes_and_a_bad_timeout_is_refused(monkeypatch):
    assert torchrun._step_timeout() == timedelta(minutes=10)
    for stated in ("0", "nan", "soon"):
        monkeypatch.setenv("CLEFKIT_STEP_TIMEOUT_MINUTES", stated)
        with pytest.raises(UsageError, match="must be a positive number"):
            torchrun._step_timeout()


def test_the_last_output_of_a_process_that_dies_in_training_is_shown(sample):
    with pytest.raises(ClefkitError, match=r"(?s)SIGKILL.*Process 1 last wrote:.*a fault in C"):
        clefkit.build_run(clefkit.Recipe(data=sample, taggers=[f"dying:{TINY}"]), devices=2)


@pytest.mark.skipif(sys.platform != "linux", reason="It forks after importing torch.")
@pytest.mark.parametrize("task", ["concepts", "captions"])
def test_a_build_killed_at_random_moments_ends_like_an_uninterrupted_one(sample, task):
    result = python("-m", "support.killed_build", sample, task)
    assert result.returncode == 0, result.stderr
    assert int(Path("kills").read_text()) >= 4
    for name in ("submission.zip", "run.csv", "scores.json"):
        assert Path("killed/run", name).read_bytes() == Path("alone/run", name).read_bytes()
    weights = [
        sorted(file.read_bytes() for file in Path(runs, ".cache/fit").rglob("*.safetensors"))
        for runs in ("alone", "killed")
    ]
    assert weights[0] == weights[1] != []
