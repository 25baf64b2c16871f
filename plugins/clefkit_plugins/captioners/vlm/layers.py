"""Finds the parts of a vision-language model, whatever its family."""

from typing import Any

from torch import nn


def image_encoders(model: Any) -> list[nn.Module]:
    encoder = model.get_encoder(modality="image")
    return [] if encoder is model else [encoder]


def linear_layers(model: Any) -> tuple[list[str], list[str]]:
    """Name the linear layers that may be adapted and quantised, and then the others.

    The others are the image encoder's and the LM head.
    """
    in_encoder = {layer for part in image_encoders(model) for layer in part.modules()}
    vocab = model.config.get_text_config(decoder=True).vocab_size
    inner: list[str] = []
    others: list[str] = []
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear):
            (others if layer in in_encoder or layer.out_features == vocab else inner).append(name)
    return inner, others
