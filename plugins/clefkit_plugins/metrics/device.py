"""Runs a metric's network on the device, in full fp32, as the organisers' scores need."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from clefkit.api import UnavailableError
from clefkit.nn import autocast, best_device, metric_dtype


def move_to_device(network: nn.Module) -> None:
    with _explaining_out_of_memory():
        network.to(best_device()).eval()


@contextmanager
def inference() -> Iterator[None]:
    """Turn off gradients and TF32, and autocast unless a reward's `reward_precision` asks for it.

    A reward is computed within a training step's autocast. TF32 keeps 10 of fp32's 23 bits, and is
    torch's default for convolutions on Ampere and newer.
    """
    cudnn: Any = torch.backends.cudnn
    backends = [cudnn.conv, torch.backends.cuda.matmul]
    with_tf32 = [backend for backend in backends if backend.fp32_precision == "tf32"]
    try:
        for backend in with_tf32:
            backend.fp32_precision = "ieee"
        with torch.inference_mode(), autocast(metric_dtype()), _explaining_out_of_memory():
            yield
    finally:
        for backend in with_tf32:
            backend.fp32_precision = "tf32"


@contextmanager
def _explaining_out_of_memory() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise UnavailableError(
            "The metric's model runs out of memory on the GPU. Free the GPU, choose a smaller "
            "model, or use the CPU by setting CUDA_VISIBLE_DEVICES=-1."
        ) from error
