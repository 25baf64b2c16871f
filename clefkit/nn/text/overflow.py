"""Keeps the layers that overflow in fp16, such as the outputs of T5's feed-forward, in fp32."""

from typing import Any

import torch
from torch import Tensor, nn


class _Fp32Linear(nn.Linear):
    def forward(self, inputs: Tensor) -> Tensor:
        device = inputs.device.type
        if torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == torch.float16:
            with torch.autocast(device, enabled=False):
                return super().forward(inputs.float())
        return super().forward(inputs)


def guard_against_overflow(model: Any) -> None:
    """Exempt from fp16 autocast the layers that transformers would load in fp32.

    transformers heeds its list only when it loads weights in fp16. Here they stay in fp32.
    """
    listed = getattr(model, "_keep_in_fp32_modules", None) or ()
    for name, module in model.named_modules():
        if type(module) is nn.Linear and any(part in listed for part in name.split(".")):
            module.__class__ = _Fp32Linear  # Its parameters keep their names.
