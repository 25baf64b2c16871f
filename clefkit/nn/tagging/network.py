"""Builds a `TorchTagger`'s network, checks what it returns, and prepares its inputs."""

import re
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from clefkit.api import (
    ClefkitError,
    Concepts,
    Context,
    TorchTagger,
    UnavailableError,
    brief_cause,
)
from clefkit.nn.device import best_device
from clefkit.nn.images import augment

# The names of autograd's nodes.
_SQUASHES = re.compile(r"(Sigmoid|Hardsigmoid|Softmax)Backward")
_APPLIES_WEIGHTS = re.compile(r"(Mm|Addmm|Bmm|Linear|Convolution)Backward")


class TaggerModel(nn.Module):
    """The author's network between 8-bit pixels and the loss."""

    loss: Callable[[Tensor, Tensor], Tensor]
    """Set for training only."""
    mean: Tensor
    std: Tensor

    def __init__(self, tagger: TorchTagger, network: nn.Module, concepts: Concepts) -> None:
        super().__init__()
        self.network = network
        self._name, self._augmentation = tagger.name, tagger.augmentation
        self._columns = len(concepts)
        for name, values in (("mean", tagger.pixel_mean), ("std", tagger.pixel_std)):
            self.register_buffer(name, 255 * torch.tensor(values).view(3, 1, 1), persistent=False)

    def train(self, mode: bool = True) -> Self:
        # In training mode, a frozen BatchNorm would go on changing its statistics.
        super().train(mode)
        for layer in self.modules():
            if isinstance(layer, _BatchNorm) and layer.affine and not layer.weight.requires_grad:
                layer.eval()
        return self

    def logits(self, pixels: Tensor) -> Tensor:
        if self.training:
            pixels = augment(pixels, **self._augmentation)
        # The cache's pixels have channels last, on which a network's `view` would fail.
        logits = self.network(((pixels - self.mean) / self.std).contiguous())
        expected = (len(pixels), self._columns)
        if not isinstance(logits, Tensor):
            raise ClefkitError(
                f"The network of '{self._name}' must return one tensor of logits, and returns a "
                f"{type(logits).__name__}. Wrap it in a module that picks out the logits."
            )
        if logits.shape != expected:
            raise ClefkitError(
                f"The network of '{self._name}' must return a logit for each image and concept, "
                f"here of shape {expected}, and returns {tuple(logits.shape)}. End it with a "
                "layer that has len(concepts) outputs."
            )
        return logits.float()

    def forward(self, inputs: Tensor, targets: Tensor) -> Tensor:
        loss = self.loss(self.logits(inputs), targets.float())
        if not isinstance(loss, Tensor) or loss.dim():
            found = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else repr(loss)
            raise ClefkitError(
                f"The loss of '{self._name}' must be a tensor with one number, the batch's mean, "
                f"and gives {found}."
            )
        return loss


def build_model(tagger: TorchTagger, concepts: Concepts, *, pretrained: bool) -> TaggerModel:
    """Return the model on the device, tried on two images. That also sizes any lazy layers."""
    # With the same seed, prediction gets the same random tensors that no state dict holds.
    torch.manual_seed(tagger.seed)
    network = _make_network(tagger, concepts, pretrained)
    model = TaggerModel(tagger, network, concepts).to(best_device()).eval()
    shape = (2, 3, tagger.image_size, tagger.image_size)
    pixels = torch.randint(256, shape, generator=torch.Generator().manual_seed(0))
    try:
        with torch.enable_grad():
            logits = model.logits(pixels.to(model.mean.device))
    except (RuntimeError, AssertionError, ValueError) as error:
        raise ClefkitError(
            f"The network of '{tagger.name}' fails on float32 images of shape {shape}: "
            f"{brief_cause(error)}. Check its layers against image_size={tagger.image_size}."
        ) from error
    if _are_probabilities(logits):
        raise ClefkitError(
            f"The network of '{tagger.name}' must return logits, and returns probabilities or "
            "their logarithms. Remove its last sigmoid or softmax: clefkit applies the sigmoid."
        )
    if not logits.requires_grad:
        raise ClefkitError(
            f"The logits of '{tagger.name}' depend on no trainable weight. Leave a layer unfrozen, "
            "and keep it out of torch.no_grad()."
        )
    return model


def check_normalisation(tagger: TorchTagger, network: nn.Module, context: Context) -> None:
    """Warn if the default normalisation is not that of a timm model in the network."""
    used = {"pixel_mean": tagger.pixel_mean, "pixel_std": tagger.pixel_std}
    if any(value != TorchTagger.model_fields[key].default for key, value in used.items()):
        return
    for module in network.modules():
        config = getattr(module, "pretrained_cfg", None) or {}
        wanted = {key: tuple(config.get(key.removeprefix("pixel_"), used[key])) for key in used}
        if wanted != used:
            options = " and ".join(f"{key}={value}" for key, value in wanted.items())
            context.warn(
                f"'{tagger.name}' normalises images as for ImageNet, but the pretrained weights "
                f"of {config.get('architecture')} expect {options}. Set those options."
            )


def _make_network(tagger: TorchTagger, concepts: Concepts, pretrained: bool) -> nn.Module:
    try:
        network = tagger.make_network(concepts, pretrained)
    except Exception as error:  # The hub, its HTTP client and the model libraries raise many types.
        if not pretrained or isinstance(error, ClefkitError):
            raise
        failure = error
    else:
        if not isinstance(network, nn.Module):
            raise ClefkitError(
                f"make_network of '{tagger.name}' must return a torch.nn.Module, and returns "
                f"{network!r}."
            )
        return network
    tagger.make_network(concepts, False)  # A fault that is not the download's shows itself here.
    raise UnavailableError(
        f"make_network of '{tagger.name}' could not load its pretrained weights "
        f"({brief_cause(failure)}). Check the network, or build once where they can be fetched."
    ) from failure


def _are_probabilities(outputs: Tensor) -> bool:
    """Look at the last operations too, as a few logits can lie between 0 and 1 by chance."""
    pending: list[Any] = [outputs.grad_fn]
    if outputs.grad_fn and outputs.grad_fn.name().startswith(("LogSoftmax", "LogSigmoid")):
        return True
    if not ((outputs >= 0) & (outputs <= 1)).all() or not outputs.any():
        return False
    seen = set()
    while pending:
        node = pending.pop()
        if node is None or node in seen or _APPLIES_WEIGHTS.match(node.name()):
            continue
        if _SQUASHES.match(node.name()):
            return True
        seen.add(node)
        pending += [earlier for earlier, _ in node.next_functions]
    return False
