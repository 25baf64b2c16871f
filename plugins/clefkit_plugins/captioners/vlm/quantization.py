"""Frozen weights in 4 or 8 bits, through bitsandbytes."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForImageTextToText, BitsAndBytesConfig

from clefkit_plugins.captioners.vlm.bitsandbytes_import import import_bitsandbytes
from clefkit_plugins.captioners.vlm.layers import linear_layers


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


def break_reference_cycles(model: Any) -> None:
    """A 4-bit weight refers to its layer, which would keep both on the card after their last use.

    bitsandbytes needs that reference only while it quantises the weight.
    """
    for weight in model.parameters():
        if type(weight).__name__ == "Params4bit":
            weight.module = None


@contextmanager
def without_outlier_columns(model: Any) -> Iterator[None]:
    """LLM.int8() picks them over all tokens, so a later token changes how earlier ones round."""
    layers = (layer for layer in model.modules() if type(layer).__name__ == "Linear8bitLt")
    states = [layer.state for layer in layers if hasattr(layer, "state")]  # Not peft's wrappers.
    thresholds = [state.threshold for state in states]
    for state in states:
        state.threshold = 0.0
    try:
        yield
    finally:
        for state, threshold in zip(states, thresholds, strict=True):
            state.threshold = threshold
