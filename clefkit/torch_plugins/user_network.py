"""Builds, feeds and stores the network that a plugin's `make_network` returns."""

import copy
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.weak import WeakIdKeyDictionary

from clefkit.api import (
    ClefkitError,
    Context,
    UnavailableError,
    brief_cause,
)
from clefkit.local.bytecode import functions_of
from clefkit.nn.training.checkpoint import distinct_weights, restore_weights
from clefkit.store.files import check_format, write_json
from clefkit.torch_plugins.image_input import ImageInputOptions

_FORMAT = 1
_DESCRIPTION = "network.json"
_WEIGHTS = "network.safetensors"
_earlier_parameters = WeakIdKeyDictionary()
"""The trainable parameters of every network made so far. It is used as a set."""


class UserNetwork(nn.Module):
    """The author's `network`, on the CPU. `make(pretrained)` calls the plugin's `make_network`."""

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        plugin: ImageInputOptions,
        make: Callable[[bool], nn.Module],
        pretrained: bool,
    ) -> None:
        super().__init__()
        self._plugin = plugin
        # With the same seed, prediction gets the same random tensors that no state dict holds.
        torch.manual_seed(plugin.seed)
        self.network: Any = _unshared(_build(plugin.name, make, pretrained), plugin).cpu()
        for name, values in (("mean", plugin.pixel_mean), ("std", plugin.pixel_std)):
            self.register_buffer(name, 255 * torch.tensor(values).view(3, 1, 1), persistent=False)

    def train(self, mode: bool = True) -> Self:
        # In training mode, a frozen BatchNorm would go on changing its statistics.
        super().train(mode)
        for layer in self.modules():
            if isinstance(layer, _BatchNorm) and layer.affine and not layer.weight.requires_grad:
                layer.eval()
        return self

    def normalised(self, pixels: Tensor) -> Tensor:
        # The cache's pixels have channels last, on which a network's `view` would fail.
        return ((pixels - self.mean) / self.std).contiguous()

    def check_normalisation(self, context: Context) -> None:
        """Warn if the default normalisation is not that of a timm model in the network."""
        used = {"pixel_mean": self._plugin.pixel_mean, "pixel_std": self._plugin.pixel_std}
        if any(value != ImageInputOptions.model_fields[key].default for key, value in used.items()):
            return
        for module in self.network.modules():
            config = getattr(module, "pretrained_cfg", None) or {}
            wanted = {key: tuple(config.get(key.removeprefix("pixel_"), used[key])) for key in used}
            if wanted != used:
                options = " and ".join(f"{key}={value}" for key, value in wanted.items())
                context.warn(
                    f"'{self._plugin.name}' normalises images as for ImageNet, but the pretrained "
                    f"weights of {config.get('architecture')} expect {options}. Set those options."
                )

    def save(self, folder: Path, **description: object) -> None:
        """Store the weights, and the JSON values from which the network is built again."""
        write_json(folder / _DESCRIPTION, {"format": _FORMAT, **description})
        save_file(distinct_weights(self.network), folder / _WEIGHTS)

    def load_weights(self, folder: Path) -> None:
        weights = read_weights(folder)
        stored, built = (
            {(name, tensor.shape) for name, tensor in tensors.items()}
            for tensors in (weights, distinct_weights(self.network))
        )
        if differing := stored ^ built:
            raise ClefkitError(
                f"The network of '{self._plugin.name}' is not the one that was trained: they "
                f"differ in {min(differing)[0]}. Its layers must depend neither on `pretrained` "
                "nor on an option that affects only prediction. If you have edited it, build "
                "again with --refit."
            )
        restore_weights(self.network, weights)


def read_description(folder: Path) -> dict[str, Any]:
    description: dict[str, Any] = json.loads((folder / _DESCRIPTION).read_bytes())
    check_format(folder / _DESCRIPTION, description["format"], _FORMAT)
    return description


def read_weights(folder: Path) -> dict[str, Tensor]:
    return load_file(folder / _WEIGHTS)


def _unshared(network: nn.Module, plugin: ImageInputOptions) -> nn.Module:
    """Copy a network that has parts from global variables, so that no fit continues another."""
    scopes = (one.__globals__ for cls in type(plugin).__mro__ for one in functions_of(cls))
    outside = {id(value) for scope in scopes for value in scope.values()}
    if any(id(part) in outside for part in (*network.modules(), *network.parameters())):
        network = copy.deepcopy(network)
    trained = [parameter for parameter in network.parameters() if parameter.requires_grad]
    if any(parameter in _earlier_parameters for parameter in trained):
        raise ClefkitError(
            f"make_network of '{plugin.name}' returns layers that it has returned before, so one "
            "fit would continue another. Make new layers in each call."
        )
    _earlier_parameters.update((parameter, None) for parameter in trained)
    return network


def _build(name: str, make: Callable[[bool], nn.Module], pretrained: bool) -> nn.Module:
    try:
        network = make(pretrained)
    except Exception as error:  # The hub, its HTTP client and the model libraries raise many types.
        if not pretrained or isinstance(error, ClefkitError):
            raise
        failure = error
    else:
        if not isinstance(network, nn.Module):
            raise ClefkitError(
                f"make_network of '{name}' must return a torch.nn.Module, and returns {network!r}."
            )
        return network
    make(False)  # A fault that is not the download's shows itself here.
    raise UnavailableError(
        f"make_network of '{name}' could not load its pretrained weights "
        f"({brief_cause(failure)}). Check the network, or build once where they can be fetched."
    ) from failure
