"""Cards that torch only describes. `doctor`'s trial operation on them runs on the CPU."""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch

CARDS = {
    "P100": ((6, 0), 16),
    "V100": ((7, 0), 32),
    "T4": ((7, 5), 15),
    "RTX 2060": ((7, 5), 6),
    "L4": ((8, 9), 22),
    "H100": ((9, 0), 80),
    "RTX 5090": ((12, 0), 32),
}
CUDA_13_BUILD = "sm_75 sm_80 sm_86 sm_90 sm_100 sm_120"


def describe_cards(monkeypatch, *names, built_for=CUDA_13_BUILD):
    current = [0]

    @contextmanager
    def device(index):
        current.append(index)
        try:
            yield
        finally:
            current.pop()

    functions = {
        "is_available": lambda: True,
        "device_count": lambda: len(names),
        "device": device,
        "get_arch_list": built_for.split,
        "get_device_name": lambda: names[current[-1]],
        "get_device_capability": lambda: CARDS[names[current[-1]]][0],
        "get_device_properties": lambda at: SimpleNamespace(
            name=names[at], total_memory=CARDS[names[at]][1] * 2**30
        ),
    }
    for name, function in functions.items():
        monkeypatch.setattr(torch.cuda, name, function)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr("clefkit.doctor.machine.best_device", lambda: torch.device("cpu"))
    monkeypatch.setattr("clefkit.doctor.machine.autocast", lambda dtype: nullcontext())
    monkeypatch.delenv("ACCELERATE_MIXED_PRECISION", raising=False)
