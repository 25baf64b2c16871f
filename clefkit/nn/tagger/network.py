"""A `TorchTagger`'s network, as the training loop calls it, and the checks of its logits."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from clefkit.api import ClefkitError, Concepts, brief_cause
from clefkit.nn.device import best_device
from clefkit.nn.images import augment
from clefkit.nn.tagger.options import TorchTaggerOptions
from clefkit.nn.user_network import UserNetwork

# The names of autograd's nodes.
_SQUASHES = re.compile(r"(Sigmoid|Hardsigmoid|Softmax)Backward")
_APPLIES_WEIGHTS = re.compile(r"(Mm|Addmm|Bmm|Linear|Convolution)Backward")


class TaggerModel(UserNetwork):
    """The author's network between 8-bit pixels and the loss."""

    loss: Callable[[Tensor, Tensor], Tensor]
    """Set for training only."""

    def __init__(self, tagger: TorchTaggerOptions, concepts: Concepts, fitted: Path | None) -> None:
        super().__init__(tagger, partial(tagger.make_network, concepts), fitted)
        self._name, self._augmentation = tagger.name, tagger.augmentation
        self._columns = len(concepts)

    def logits(self, pixels: Tensor) -> Tensor:
        if self.training:
            pixels = augment(pixels, **self._augmentation)
        logits = self.network(self.normalised(pixels))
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


def build_model(tagger: TorchTaggerOptions, concepts: Concepts, fitted: Path | None) -> TaggerModel:
    """Return the model on the device, tried on two images. That also sizes any lazy layers."""
    model = TaggerModel(tagger, concepts, fitted).to(best_device()).eval()
    shape = tuple((pixels := model.trial_pixels()).shape)
    try:
        with torch.enable_grad():
            logits = model.logits(pixels)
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
