"""An exponential moving average (EMA) of a model's weights.

torch's `AveragedModel` would copy the whole model, with its frozen and quantised weights, and
average either no buffer or all, even those in which a model counts something.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.optim.swa_utils import get_ema_multi_avg_fn


class WeightAverage:
    """Averages the trained weights and BatchNorm's statistics. A decay of 0 does nothing."""

    def __init__(self, model: nn.Module, decay: float) -> None:
        self._decay = decay
        self._current = _averaged_tensors(model) if decay else {}
        # In half precision, the small updates would be rounded away.
        self.tensors = {
            name: tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32), copy=True)
            for name, tensor in self._current.items()
        }
        self.set_aside: dict[str, Tensor] = {}
        """The model's own weights, for as long as it may hold averaged ones."""

    @torch.no_grad()
    def update(self, step: int) -> None:
        if not self.tensors:
            return
        # TensorFlow's warm-up: a short training is not held back by its starting weights.
        decay = min(self._decay, (1 + step) / (10 + step))
        current = [self._current[name].to(one.dtype) for name, one in self.tensors.items()]
        get_ema_multi_avg_fn(decay)(list(self.tensors.values()), current, step)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Give the model the averaged weights during the block."""
        self.set_aside = {
            name: self._current[name].detach().to("cpu", copy=True).contiguous()
            for name in self.tensors
        }
        try:
            self._load(self.tensors)
            yield
        finally:
            self._load(self.set_aside)
            self.set_aside = {}

    @torch.no_grad()
    def _load(self, weights: Mapping[str, Tensor]) -> None:
        for name, weight in weights.items():
            self._current[name].copy_(weight)


def _averaged_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Each is under its first name in the state dict."""
    norms = [layer for layer in model.modules() if isinstance(layer, _BatchNorm)]
    wanted = {id(weight) for weight in model.parameters() if weight.requires_grad}
    wanted |= {id(one) for layer in norms for one in (layer.running_mean, layer.running_var)}
    found = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if id(tensor) in wanted:
            wanted.remove(id(tensor))
            found[name] = tensor
    return found
