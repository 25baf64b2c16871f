"""Chooses the device, and describes it."""

import ctypes
import os
import platform
import shutil
from functools import cache

import torch

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_MAX_KEPT_BYTES = 2**31 - 1


def best_device() -> torch.device:
    """Return CUDA, else Apple's MPS, else the CPU. On the CPU, also tune the memory allocator."""
    if torch.cuda.is_available():
        return torch.device("cuda")
    if torch.backends.mps.is_available():
        return torch.device("mps")
    _keep_freed_memory()
    return torch.device("cpu")


def device_name() -> str:
    device = best_device()
    if device.type == "cuda":
        return torch.cuda.get_device_name()
    return "Apple's MPS" if device.type == "mps" else "the CPU"


def unusable_gpu() -> str | None:
    """Explain why the machine's GPU goes unused, unless it has none or the user has hidden it."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if torch.cuda.is_available() or hidden or not shutil.which("nvidia-smi"):
        return None
    return (
        "This machine has NVIDIA's tools, but torch sees no GPU, so the CPU is used. Check the "
        "driver, the job's allocation, and that torch is a CUDA build: `clefkit doctor` helps."
    )


def is_out_of_memory(error: RuntimeError) -> bool:
    # Only CUDA raises `torch.OutOfMemoryError`, so go by the message.
    return "out of memory" in str(error) or "can't allocate memory" in str(error)


@cache
def _keep_freed_memory() -> None:
    """Have glibc reuse large blocks, instead of paying page faults for each new activation."""
    if platform.libc_ver()[0] != "glibc" or "MALLOC_MMAP_MAX_" in os.environ:
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, _MAX_KEPT_BYTES)
