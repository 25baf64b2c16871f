"""LoRA adapters: added for training, and merged into the frozen weights for decoding."""

from pathlib import Path
from typing import Any

from clefkit_plugins.captioners.vlm import files
from clefkit_plugins.captioners.vlm.bitsandbytes_import import import_bitsandbytes
from clefkit_plugins.captioners.vlm.layers import linear_layers

_DROPOUT = 0.05


def add_adapters(model: Any, rank: int) -> Any:
    """Freeze a model, and add LoRA to its linear layers outside the image encoder and LM head."""
    import_bitsandbytes()
    from peft import LoraConfig, get_peft_model

    _name_base(model)
    targets, _ = linear_layers(model)
    config = LoraConfig(r=rank, lora_alpha=2 * rank, lora_dropout=_DROPOUT, target_modules=targets)
    return get_peft_model(model, config)


def load_adapters(model: Any, folder: Path, *, to_train: bool = False) -> Any:
    """Add stored adapters to a model, as `add_adapters` adds new ones."""
    import_bitsandbytes()
    from peft import PeftModel

    with files.reading(folder):
        # If a file is missing, peft treats the path as the name of a model on the hub.
        for name in ("adapter_config.json", "adapter_model.safetensors"):
            (folder / name).stat()
        _name_base(model)
        return PeftModel.from_pretrained(model, folder, is_trainable=to_train, torch_device="cpu")


def apply_adapters(model: Any, folder: Path) -> Any:
    """Return the model with stored adapters: merged, unless its weights are quantised."""
    adapted = load_adapters(model, folder)
    if is_quantised(model):
        return adapted.get_base_model()  # Quantising the sum would round most of the update away.
    return adapted.merge_and_unload()  # It adds in float32, and so rounds once.


def is_quantised(model: Any) -> bool:
    return bool(getattr(model, "is_quantized", False))


def _name_base(model: Any) -> None:
    # peft stores this name with the adapters, and it would be a path into this machine's cache.
    model.name_or_path = model.config.name_or_path = f"../{files.MODEL}"
