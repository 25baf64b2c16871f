"""Frozen weights in 4 or 8 bits, through bitsandbytes."""

import logging
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForImageTextToText, BitsAndBytesConfig

from clefkit_plugins.captioners.vlm.layers import linear_layers


def import_bitsandbytes() -> None:
    """Import it, if installed, before peft or transformers does, and keep it off the network.

    On a CPU with bf16, its import would fetch a kernel from the hub and run it, even beside a GPU.
    """
    if "bitsandbytes" in sys.modules or find_spec("bitsandbytes") is None:
        return
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    kernels = sys.modules.get("kernels")
    sys.modules["kernels"] = None  # type: ignore[assignment]  # Importing it now fails.
    try:
        import_module("bitsandbytes")
    finally:
        del sys.modules["kernels"]
        if kernels is not None:
            sys.modules["kernels"] = kernels


def quantization_config(folder: Path, quantize: str, dtype: torch.dtype) -> BitsAndBytesConfig:
    """Return the settings of QLoRA for `4bit`, and those of LLM.int8() for `8bit`."""
    import_bitsandbytes()
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if getattr(config, "quantization_config", None):
        raise ValueError(f"it is quantised already, so leave out quantize={quantize}")
    with torch.device("meta"):
        _, skipped = linear_layers(AutoModelForImageTextToText.from_config(config))
    return BitsAndBytesConfig(
        load_in_4bit=quantize == "4bit",
        load_in_8bit=quantize == "8bit",
        llm_int8_skip_modules=skipped,  # Despite its name, this holds for 4 bits too.
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
    )


def forbid_cpu_repacking(model: Any) -> None:
    """On a CPU with bf16, a 4-bit layer in eval mode would repack its weights for good.

    The kernel that reads those has no backward pass, and refuses many shapes.
    """
    for layer in model.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            layer.support_avx512bf16_for_cpu = False
