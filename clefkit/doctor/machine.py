"""What this machine has: devices, shared memory, disk, and clefkit's extras."""

import os
import platform
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from importlib.metadata import PackageNotFoundError, distribution, version
from importlib.util import find_spec
from pathlib import Path

import torch
from packaging.requirements import Requirement
from rich.filesize import decimal

from clefkit.distributed.launch import usable_cores
from clefkit.doctor.devices import DeviceCheck
from clefkit.nn.device import unusable_gpu

_SHARED_MEMORY = Path("/dev/shm")
_SHARED_MEMORY_FOR_NCCL = 10**9
_LITTLE_DISK = 10**10
_NOT_FOR_USERS = ("dev", "benchmarks")


@dataclass(frozen=True, kw_only=True)
class Machine:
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
    device_checks: list[DeviceCheck] = field(default_factory=list)
    """Each of `devices`, or else the CPU, after a trial operation."""


def inspect_machine(runs: Path, device_checks: list[DeviceCheck]) -> Machine:
    cards = device_checks if torch.cuda.is_available() else []
    devices = [f"{card.name}, {decimal(card.memory)}" for card in cards]
    shared = shutil.disk_usage(_SHARED_MEMORY).free if _SHARED_MEMORY.is_dir() else None
    existing = next(folder for folder in (runs, *runs.parents) if folder.exists())
    disk, extras = shutil.disk_usage(existing).free, _extras()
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
    """Before 0.22, peft raises at its first adapter beside an old torchao, such as Colab's."""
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


def _extras() -> dict[str, bool]:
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
