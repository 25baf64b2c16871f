"""LoRA adapters: added for training, and merged into the frozen weights for decoding."""

from pathlib import Path
from typing import Any

import torch

from clefkit.api import Context
from clefkit_plugins.captioners.vlm import files
from clefkit_plugins.captioners.vlm.layers import linear_layers
from clefkit_plugins.captioners.vlm.quantization import import_bitsandbytes

_DROPOUT = 0.05
_MOST_ROUNDING_ERROR = 0.25
"""The norm of the error that merging may add, as a share of the norm of the adapters' update."""


def add_adapters(model: Any, rank: int) -> Any:
    """Freeze a model, and add LoRA to its linear layers outside the image encoder and LM head."""
    import_bitsandbytes()
    from peft import LoraConfig, get_peft_model

    # peft stores this name with the adapters, and it would be a path into this machine's cache.
    model.name_or_path = model.config.name_or_path = f"../{files.MODEL}"
    targets, _ = linear_layers(model)
    config = LoraConfig(r=rank, lora_alpha=2 * rank, lora_dropout=_DROPOUT, target_modules=targets)
    return get_peft_model(model, config)


def apply_adapters(model: Any, folder: Path, context: Context) -> Any:
    """Return the model with stored adapters: merged, unless rounding would undo the training."""
    import_bitsandbytes()
    from peft import PeftModel

    with files.reading(folder):
        # If a file is missing, peft treats the path as the name of a model on the hub.
        for name in ("adapter_config.json", "adapter_model.safetensors"):
            (folder / name).stat()
        adapted = PeftModel.from_pretrained(model, folder, torch_device="cpu")
    if getattr(model, "is_quantized", False):
        reason = "the weights are quantised"
    elif (error := rounding_error(adapted)) > _MOST_ROUNDING_ERROR:
        reason = f"rounding would change their update by {error:.0%}"
    else:
        return adapted.merge_and_unload()  # It adds in float32, and so rounds once.
    context.note(f"  The adapters stay unmerged, which is slower, as {reason}.")
    return adapted.get_base_model()


@torch.no_grad()
def rounding_error(adapted: Any) -> float:
    """Return the norm of the error that merging would add, over the norm of the update."""
    from peft.tuners.lora import LoraLayer

    error = size = 0.0
    for layer in adapted.modules():
        if isinstance(layer, LoraLayer) and layer.weight.dtype != torch.float32:
            update = layer.get_delta_weight(adapted.active_adapter)
            merged = layer.weight.float() + update
            error += float((merged.to(layer.weight.dtype) - merged).square().sum())
            size += float(update.square().sum())
    return float((error / size) ** 0.5) if size else 0.0
