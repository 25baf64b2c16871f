"""Inspects this machine: its devices, shared memory, disk, and clefkit's extras."""

import os
import platform
import shutil
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, distribution, version
from importlib.util import find_spec
from pathlib import Path

import psutil
import torch
from packaging.requirements import Requirement
from rich.filesize import decimal
from torch import nn
from torch.nn import functional

from clefkit.distributed.launch import usable_cores
from clefkit.errors import brief_cause
from clefkit.nn.device import (
    best_device,
    device_name,
    is_out_of_memory,
    missing_kernels,
    unusable_gpu,
)
from clefkit.nn.precision import DTYPES, autocast, precision_for_fitting

# A container's limit, under versions 2 and 1 of Linux's control groups.
_RAM_LIMITS = (
    Path("/sys/fs/cgroup/memory.max"),
    Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"),
)
_SHARED_MEMORY = Path("/dev/shm")
_SHARED_MEMORY_FOR_NCCL = 10**9
_LITTLE_DISK = 10**10
_NOT_FOR_USERS = ("dev", "benchmarks")


@dataclass(frozen=True, kw_only=True)
class DeviceCheck:
    """The result of a trial operation on one device."""

    name: str
    memory: int
    """Bytes in all: a card's own memory, or the RAM for the CPU."""
    precision: str | None
    """What `precision=auto` gives a large model here. None if the device fails."""
    problem: str | None


@dataclass(frozen=True, kw_only=True)
class Machine:
    """What this machine has, and the problems that a build would meet on it."""

    versions: dict[str, str]
    devices: list[str]
    """The accelerators that training would use. With none, it uses the CPU."""
    cores: int
    shared_memory: int | None
    """Free bytes, where the system has /dev/shm."""
    disk: int
    """Free bytes under the runs folder."""
    extras: dict[str, bool]
    """Whether each is installed."""
    problems: list[str]
    device_checks: list[DeviceCheck]
    """Each of `devices`, or else the CPU, after a trial operation."""


def try_devices() -> list[DeviceCheck]:
    """Run a trial operation on each CUDA card; with none, on Apple's MPS or the CPU."""
    if not torch.cuda.is_available():
        is_mps = best_device().type == "mps"
        return [_check(device_name(), torch.mps.recommended_max_memory() if is_mps else _ram())]
    checks = []
    for index in range(torch.cuda.device_count()):
        card = torch.cuda.get_device_properties(index)
        checks.append(_check(card.name, card.total_memory, index))
    return checks


def _check(name: str, memory: int, card: int = -1) -> DeviceCheck:
    precision = None
    try:
        with torch.cuda.device(card):  # With -1, this does nothing.
            problem = missing_kernels() if card >= 0 else None
            precision = None if problem else _run_trial()
    except RuntimeError as error:
        remedy = "Reinstall torch, in a build that suits this device and its driver."
        if is_out_of_memory(error) or "busy" in str(error):
            remedy = "Another process is using it: end that, or choose another device."
        problem = f"A trial operation failed on {name} ({brief_cause(error)}). {remedy}"
    return DeviceCheck(name=name, memory=memory, precision=precision, problem=problem)


def _run_trial() -> str:
    """Run a convolution and a matrix product in the precision of `auto`, and return its name."""
    large_model = nn.Linear(2**15, 2**15, device="meta")
    precision = precision_for_fitting("model", large_model, "auto")
    ones = torch.ones(8, 8, 8, 8, device=best_device())
    with autocast(DTYPES[precision]):
        features = functional.conv2d(ones, ones).flatten(1)
        product = features @ ones[0, 0]
    # Reading the result waits for the device, which reports most errors only then.
    if (result := product.float().mean().item()) != ones.numel():
        raise RuntimeError(f"it gave {result:g} in place of {ones.numel()}")
    return precision


def _ram() -> int:
    """Return the bytes of RAM that this process may use."""
    sizes: list[int] = [psutil.virtual_memory().total]
    for file in _RAM_LIMITS:
        with suppress(OSError, ValueError):  # With no limit, the file is absent or says "max".
            sizes.append(int(file.read_text()))
    return min(sizes)


def inspect_machine(runs: Path, device_checks: list[DeviceCheck]) -> Machine:
    """Describe the machine for a build in the folder `runs`, given what `try_devices` found."""
    cards = device_checks if torch.cuda.is_available() else []
    devices = [f"{card.name}, {decimal(card.memory)}" for card in cards]
    shared = shutil.disk_usage(_SHARED_MEMORY).free if _SHARED_MEMORY.is_dir() else None
    existing = next(folder for folder in (runs, *runs.parents) if folder.exists())
    disk, extras = shutil.disk_usage(existing).free, installed_extras()
    checks = {
        "Shared memory is under 1 GB, and several GPUs need it to exchange gradients. Under "
        "Docker, pass --shm-size=1g.": (
            len(devices) > 1 and shared is not None and shared < _SHARED_MEMORY_FOR_NCCL
        ),
        f"The disk of {runs} has under 10 GB free. Try `clefkit run clean`, or --runs.": (
            disk < _LITTLE_DISK
        ),
        f"{existing} cannot be written to. Pass --runs.": not os.access(existing, os.W_OK),
        "Both builds of FAISS are installed, and one overwrites the other. Uninstall both, and "
        "install the extra `cpu` or `gpu`.": extras.get("cpu") and extras.get("gpu"),
    }
    problems = [
        unusable_gpu(),
        *(check.problem for check in device_checks),
        _peft_beside_torchao(),
        *(problem for problem, found in checks.items() if found),
    ]
    libraries = {name: version(name) for name in ("clefkit", "torch", "timm", "transformers")}
    return Machine(
        versions={"python": platform.python_version(), **libraries},
        devices=devices or (["Apple MPS"] if torch.backends.mps.is_available() else []),
        cores=usable_cores(),
        shared_memory=shared,
        disk=disk,
        extras=extras,
        problems=list(dict.fromkeys(filter(None, problems))),
        device_checks=device_checks,
    )


def _peft_beside_torchao() -> str | None:
    """Explain why peft cannot be used, unless it can.

    Before 0.22, peft raises at its first adapter beside an old torchao, such as Colab's.
    """
    if not (find_spec("peft") and find_spec("torchao")):
        return None
    # Importing peft can print warnings and ask the hub for kernels, so another process does it.
    trial = subprocess.run(
        [sys.executable, "-c", "import peft.import_utils as peft; peft.is_torchao_available()"],
        # `python -c` would import from the working directory, which may be a data folder.
        env=os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONSAFEPATH": "1"},
        capture_output=True,
        text=True,
        errors="replace",
    )
    if not trial.returncode:
        return None
    cause = trial.stderr.strip().rpartition("\n")[2] or f"exit code {trial.returncode}"
    return (
        f"finetune=lora would fail, as peft cannot be used beside the installed torchao ({cause}). "
        "Upgrade peft, or uninstall torchao: clefkit does not use it."
    )


def installed_extras() -> dict[str, bool]:
    """Return whether each of clefkit's extras is installed, by its name."""
    package = distribution("clefkit")
    needs = [Requirement(line) for line in package.requires or ()]
    return {
        extra: all(
            _is_met(need)
            for need in needs
            if need.marker and need.marker.evaluate({"extra": extra})
        )
        for extra in package.metadata.get_all("Provides-Extra") or ()
        if extra not in _NOT_FOR_USERS
    }


def _is_met(need: Requirement) -> bool:
    try:
        return need.specifier.contains(version(need.name), prereleases=True)
    except PackageNotFoundError:
        return False
