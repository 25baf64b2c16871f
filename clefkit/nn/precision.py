"""Turns a plugin's `precision` option into a dtype, for this device and this model."""

import math
import os
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Literal

import torch
from safetensors import safe_open
from torch import nn

from clefkit.api import Context, UsageError
from clefkit.nn.device import best_device, device_name, unusable_gpu

Part = Literal["features", "model"]

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_TITLES = {"features": "frozen features", "model": "the model"}
_FIRST_WITH_FP16, _FIRST_WITH_BF16 = (7, 0), (8, 0)
# On a CPU, a small model such as a head gains little from bf16. See docs/results.md.
_FEWEST_WEIGHTS_FOR_CPU_BF16 = 5_000_000
# A narrower model spends on quantising its activations what int8 gains over bf16.
_FEWEST_WEIGHTS_FOR_INT8_OVER_BF16 = 50_000_000
_MOST_WEIGHTS_FOR_GPU_FP32 = 1_000_000_000
# For each feature, the values of ONEDNN_MAX_CPU_ISA that rule it out.
_LIMITS_BELOW = {
    "avx512_vnni": "SSE41|AVX|AVX2.*|AVX512_CORE",
    "avx512_bf16": "SSE41|AVX|AVX2.*|AVX512_CORE(_VNNI)?",
    "amx_bf16": "(?!.*AMX)(SSE|AVX).*",
}


def choose_precision(part: Part, model: nn.Module | Path, context: Context) -> torch.dtype:
    """Return the dtype in which to run a network: a module, or a folder of safetensors files.

    `part` is `features` for a frozen backbone whose output is cached, and `model` for the plugin's
    own network. In `fit`, the first call for a part resolves the option `precision`, and records
    the result. Later calls, and those in prediction, return what was recorded.

    Half precision is applied by autocast. In fp32, torch's default of TF32 for convolutions stays
    on. On a CPU, `auto` gives bf16 only to a network of 5 million weights or more, and
    ONEDNN_MAX_CPU_ISA limits the instructions that the CPU is taken to have.
    """
    return DTYPES.get(_recorded_precision(part, model, context), torch.float32)


def pooled_precision(
    folder: Path, name: str | None, survives_int8: Callable[[], bool], context: Context
) -> torch.dtype:
    """Return the dtype of a frozen backbone's pooled features, which may also be `torch.int8`.

    One of several backbones has a `name`, and gets the dtype that it would have alone. Only `auto`
    gives int8, and only where it is fastest and `survives_int8` finds it accurate enough.
    """
    of = f" of {name}" if name else ""
    recorded = _recorded_precision("features", folder, context, of, survives_int8)
    return DTYPES.get(recorded, torch.int8)


def _recorded_precision(
    part: Part,
    model: nn.Module | Path,
    context: Context,
    of: str = "",
    survives_int8: Callable[[], bool] = lambda: False,
) -> str:
    networks = context.networks
    if (key := part + of) not in networks.precision:
        if networks.fitted_precision is None:
            name = precision_for_fitting(part, model, networks.stated_precision)
            if networks.stated_precision == "auto" and _int8_is_fastest(model) and survives_int8():
                name = "int8"
            context.note(f"  {_TITLES[part]}{of} in {name}, on {device_name()}")
        else:
            name = _for_predicting(networks.fitted_precision.get(key), model, context)
        if problem := unusable_gpu():
            context.warn(problem)
        networks.precision[key], networks.device = name, device_name()
    return networks.precision[key]


def autocast(dtype: torch.dtype) -> AbstractContextManager[object]:
    """Run a block in mixed precision on the device. `torch.float32` turns mixed precision off.

    Do not `yield` inside the block, as the caller's code would then run in it too.
    """
    enabled = dtype != torch.float32
    return torch.autocast(best_device().type, dtype if enabled else None, enabled)


def cpu_has(feature: Literal["avx512_bf16", "avx512_vnni", "amx_bf16"]) -> bool:
    """Say whether the CPU has these instructions, and ONEDNN_MAX_CPU_ISA lets torch use them."""
    if re.fullmatch(_LIMITS_BELOW[feature], os.environ.get("ONEDNN_MAX_CPU_ISA", "").upper()):
        return False
    if hasattr(torch.cpu, "get_capabilities"):
        return bool(torch.cpu.get_capabilities().get(feature))
    # torch 2.10, which Kaggle has, offers no public call.
    if feature == "amx_bf16":
        return torch.cpu._is_amx_tile_supported()
    if feature == "avx512_vnni":
        return torch.cpu._is_vnni_supported()
    return torch.cpu._is_avx512_bf16_supported()


def precision_for_fitting(part: Part, model: nn.Module | Path, stated: str | None) -> str:
    """Resolve the option `precision` for this device. None is for a plugin without the option."""
    device = best_device().type
    if stated not in (None, "auto"):
        if stated == "bf16" and device == "cuda" and not _has_bf16():
            raise UsageError(f"precision=bf16, but {device_name()} has no bf16. Use auto or fp16.")
        return stated
    if part == "model" and (variable := os.environ.get("ACCELERATE_MIXED_PRECISION")):
        return variable.lower() if variable.lower() in DTYPES else "fp32"
    # A plugin without the option gets mixed precision only for its own model, on CUDA.
    if device == "cuda" and (stated or part == "model"):
        return _fastest_on_cuda()
    if device == "cpu" and stated and _has_bf16() and _gains_on_cpu(part, model):
        return "bf16"
    return "fp32"


def _for_predicting(fitted: str | None, model: nn.Module | Path, context: Context) -> str:
    """Return the fit's precision, or the nearest that the device has. None: it recorded none."""
    on_cuda = best_device().type == "cuda"
    if fitted == "int8" and _has_int8():
        return fitted
    if fitted == "fp32" or (fitted == "bf16" and _has_bf16()) or (fitted == "fp16" and on_cuda):
        return fitted
    if fitted and fitted == context.networks.stated_precision and not on_cuda:
        return fitted  # The user chose it, and it can be emulated.
    too_large = on_cuda and _count_weights(model) > _MOST_WEIGHTS_FOR_GPU_FP32
    name = _fastest_on_cuda() if too_large else "fp32"
    if fitted:
        context.warn(
            f"A model was fitted in {fitted}, which {device_name()} lacks, so it predicts in "
            f"{name}. A few predictions may differ from those on the device that fitted it."
        )
    elif name == "fp16":
        context.warn(
            "A large model predicts in fp16, to fit the card. A few predictions may differ from "
            "those in fp32."
        )
    return name


def _fastest_on_cuda() -> str:
    if _has_bf16():
        return "bf16"
    return "fp16" if torch.cuda.get_device_capability() >= _FIRST_WITH_FP16 else "fp32"


def _has_bf16() -> bool:
    """Say whether the device computes in bf16 natively. Emulating it is slower than fp32."""
    device = best_device().type
    if device == "cuda":
        return torch.cuda.get_device_capability() >= _FIRST_WITH_BF16
    return device == "cpu" and cpu_has("avx512_bf16")


def _has_int8() -> bool:
    """Say whether the device is a CPU with AVX-512 VNNI, its instructions for int8 products."""
    return best_device().type == "cpu" and cpu_has("avx512_vnni")


def _int8_is_fastest(model: nn.Module | Path) -> bool:
    """Say whether int8 beats the other formats here. It speeds up only linear layers."""
    if not isinstance(model, Path) or not _has_int8() or cpu_has("amx_bf16"):
        return False
    linear = sum(math.prod(shape) for shape in _shapes(model) if len(shape) == 2)
    fewest = _FEWEST_WEIGHTS_FOR_INT8_OVER_BF16 if _has_bf16() else _FEWEST_WEIGHTS_FOR_CPU_BF16
    return linear >= max(fewest, _count_weights(model) / 2)


def _gains_on_cpu(part: Part, model: nn.Module | Path) -> bool:
    if _count_weights(model) < _FEWEST_WEIGHTS_FOR_CPU_BF16:
        return False
    layers = list(model.modules()) if isinstance(model, nn.Module) and part == "model" else []
    # EfficientNets and MobileNets, which have both, train more slowly in bf16.
    convolutions = (layer for layer in layers if isinstance(layer, nn.Conv2d))
    depthwise = any(layer.groups == layer.in_channels for layer in convolutions)
    return not (depthwise and any(isinstance(layer, nn.BatchNorm2d) for layer in layers))


def _count_weights(model: nn.Module | Path) -> int:
    if isinstance(model, nn.Module):
        return sum(parameter.numel() for parameter in model.parameters())
    return sum(map(math.prod, _shapes(model)))


def _shapes(folder: Path) -> Iterator[list[int]]:
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            names = file.keys()
            yield from (file.get_slice(name).get_shape() for name in names)
