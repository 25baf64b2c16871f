"""Tries each device with a real operation, and reads its memory."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch
from torch import nn
from torch.nn import functional

from clefkit.errors import brief_cause
from clefkit.nn.device import best_device, device_name, is_out_of_memory, missing_kernels
from clefkit.nn.precision import DTYPES, autocast, precision_for_fitting

# A container's limit, under versions 2 and 1 of Linux's control groups.
_RAM_LIMITS = (
    Path("/sys/fs/cgroup/memory.max"),
    Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"),
)


@dataclass(frozen=True, kw_only=True)
class DeviceCheck:
    name: str
    memory: int
    """Bytes in all: a card's own memory, or the RAM for the CPU."""
    precision: str | None
    """What `precision=auto` gives a large model here. None if the device fails."""
    problem: str | None


def try_devices() -> list[DeviceCheck]:
    """Check each CUDA card; with none, Apple's MPS or the CPU."""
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
    sizes: list[int] = [psutil.virtual_memory().total]
    for file in _RAM_LIMITS:
        with suppress(OSError, ValueError):  # With no limit, the file is absent or says "max".
            sizes.append(int(file.read_text()))
    return min(sizes)
