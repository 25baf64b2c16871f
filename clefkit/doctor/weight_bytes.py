"""The bytes that a model's weights take on the device, with gradients and optimiser state."""

from typing import Any

from torch import nn

from clefkit.api import PretrainedModel

_TRAINED = 16  # The weight, its gradient and AdamW's two moments, all in fp32.
_FROZEN = {"fp32": 4, "bf16": 2, "fp16": 2}
# NF4 has a scale for every 64 weights, which double quantisation keeps in one byte.
_QUANTISED = {"8bit": 1, "4bit": 1 / 2 + 1 / 64}


def weight_bytes(
    model: nn.Module, loaded: PretrainedModel, precision: str, ema: bool = False
) -> int:
    """`precision` is `loaded.precision`, with `auto` resolved. Tied weights count once."""
    trained = _TRAINED + (_FROZEN["fp32"] if ema else 0)
    if loaded.trained:
        layers = [layer for layer in model.modules() if list(layer.parameters(recurse=False))]
        frozen = {
            weight
            for layer in layers[: loaded.frozen_layers]
            for weight in layer.parameters(recurse=False)
        }
        return sum(
            weight.numel() * (_FROZEN["fp32"] if weight in frozen else trained)
            for weight in model.parameters()
        )
    size: float = _FROZEN[precision] * sum(weight.numel() for weight in model.parameters())
    if loaded.lora_rank or loaded.quantize != "none":
        for layer in _language_layers(model):
            size += trained * loaded.lora_rank * (layer.in_features + layer.out_features)
            if loaded.quantize != "none":
                size -= (_FROZEN[precision] - _QUANTISED[loaded.quantize]) * layer.weight.numel()
    return round(size)


def _language_layers(model: Any) -> list[nn.Linear]:
    """Return a transformers model's linear layers outside the image encoder and the LM head."""
    encoder = model.get_encoder(modality="image")
    left_out = set() if encoder is model else set(encoder.modules())
    vocabulary = model.config.get_text_config(decoder=True).vocab_size
    return [
        layer
        for layer in model.modules()
        if isinstance(layer, nn.Linear)
        and layer not in left_out
        and layer.out_features != vocabulary
    ]
