"""Heat maps from the gradients of a convolutional network or a vision transformer.

Grad-CAM: Selvaraju et al., 2017. HiResCAM: Draelos and Carin, 2020. Conductance: Dhamdhere et al.,
2019. Captum runs the whole network again for each score, where here they share one forward pass.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from clefkit.nn.backbones.backbone import FeatureMap

_SMALLEST_SIDE = 6
_MOST_PREFIX_TOKENS = 8  # A class token and registers.
_PATH_POINTS = 5
_SMOOTHING = 1 / 12  # As a fraction of the side. Single patches of a transformer are noisy.

Scores = Callable[[Tensor], Tensor]


class _Layer(NamedTuple):
    activations: Tensor
    side: int
    by_position: Callable[[Tensor], Tensor]
    """Rearranges the activations, or their gradient, as images x positions x channels."""

    def gradients(self, scores: Tensor) -> Tensor:
        """Return scores x images x positions x channels."""
        found = [
            torch.autograd.grad(score, self.activations, retain_graph=True, materialize_grads=True)
            for score in scores.sum(0)
        ]
        return torch.stack([self.by_position(gradient) for (gradient,) in found])


def gradient_maps(
    network: nn.Module, pixels: Tensor, scores: Scores, *, pooled: bool = False
) -> NDArray[np.float32] | None:
    """Return a square heat map for each score, or None if the network has no usable feature map.

    `pixels` is one image, 1 x 3 x size x size. `scores(pixels)` runs `network` on a batch of such
    images, and returns logits or log-probabilities: images x scores. Everything runs in fp32.
    With `pooled`, the scores come from a global pooling of the last feature map, which allows
    Grad-CAM. Otherwise each position keeps its own gradient, as in HiResCAM.

    Each channel is centred. For a transformer with a class token, gradient times the values of the
    last attention is added. If the last feature map has fewer than 6 positions a side, the map is
    the conductance of the last layer that has 6, on a path of 5 points from a flat image. Every map
    is blurred by a twelfth of its side. The tests compare Grad-CAM and conductance with Captum's.

    A network that crops the image, or reads several views of it, gets None. Any other must keep the
    image's orientation. In `explain`, the views of `tta` and guidance by `concepts=@RUN` play no
    part in these maps.
    """
    from scipy.ndimage import gaussian_filter  # Slow to import, and every build imports this file.

    pixels = pixels.float()
    # cuDNN's recurrent layers have no backward pass in evaluation mode.
    with torch.enable_grad(), torch.backends.cudnn.flags(enabled=False):
        outputs, layers, values = _run(network, pixels, scores)
        if not outputs.requires_grad or all(layer.side < _SMALLEST_SIDE for layer in layers):
            return None
        if layers[-1].side >= _SMALLEST_SIDE:
            maps = _last_layer_maps(layers[-1], outputs, pooled)
            maps = maps + _class_token_maps(values, layers[-1], outputs)
        else:
            maps = _conductance(network, pixels, scores)
    side = math.isqrt(maps.shape[1])
    squares = maps.detach().view(-1, side, side).cpu().numpy()
    if not squares.any():
        return None
    # Reflection at the edges would count a corner four times, and put many peaks there.
    return np.asarray(gaussian_filter(squares, side * _SMOOTHING, mode="constant", axes=(1, 2)))


def _last_layer_maps(layer: _Layer, scores: Tensor, pooled: bool) -> Tensor:
    """Each channel is centred, so a position counts by how it differs from the rest."""
    activations = layer.by_position(layer.activations)[0]
    gradients = layer.gradients(scores)[:, 0]
    weights = gradients.mean(1, keepdim=True) if pooled else gradients
    return (weights * (activations - activations.mean(0))).sum(2)


def _class_token_maps(values: Tensor | None, last: _Layer, scores: Tensor) -> Tensor | float:
    """Return gradient times the values of the last attention, by which a class token sees patches.

    Grad-CAM on the last feature map is blind to all that a head reads from that token.
    """
    patches = last.side**2
    if values is None or not 0 < values.shape[-2] - patches <= _MOST_PREFIX_TOKENS:
        return 0.0
    layer = _Layer(
        values, last.side, lambda tensor: tensor[..., -patches:, :].movedim(-2, 1).flatten(2)
    )
    return (layer.gradients(scores) * layer.by_position(values)).sum((1, 3))


def _conductance(network: nn.Module, pixels: Tensor, scores: Scores) -> Tensor:
    """For small images, whose last feature map is too coarse: integrated gradients at a finer one.

    A single gradient is unreliable that far from the output. The path starts at a flat image.
    """
    flat = pixels.mean((2, 3), keepdim=True)
    steps = torch.linspace(0, 1, _PATH_POINTS, device=pixels.device).view(-1, 1, 1, 1)
    outputs, layers, _ = _run(network, flat + steps * (pixels - flat), scores)
    layer = [layer for layer in layers if layer.side >= _SMALLEST_SIDE][-1]
    gradients, changes = layer.gradients(outputs), layer.by_position(layer.activations).diff(dim=0)
    return ((gradients[:, 1:] + gradients[:, :-1]) / 2 * changes).sum((1, 3))


def _run(
    network: nn.Module, pixels: Tensor, scores: Scores
) -> tuple[Tensor, list[_Layer], Tensor | None]:
    """Return the scores, the network's feature maps in order, and its last attention's values."""
    layers: list[_Layer] = []
    convolutions: list[tuple[nn.Module, int]] = []
    watcher = _AttentionValues()

    def record(module: nn.Module, inputs: Sequence[Tensor], output: object) -> None:
        if isinstance(module, nn.Conv2d) and inputs:
            convolutions.append((module, min(inputs[0].shape[-2:])))
        layer = _as_layer(output, len(pixels), layers)
        if layer and layer.activations.requires_grad:
            layers.append(layer)

    with ExitStack() as hooks:
        for module in network.modules():
            if not isinstance(module, torch.jit.ScriptModule):  # These refuse hooks.
                hooks.enter_context(module.register_forward_hook(record))
        # Only the network's own attention counts, and not that of a decoder after it.
        hooks.enter_context(network.register_forward_pre_hook(lambda *_: watcher.start()))
        hooks.enter_context(network.register_forward_hook(lambda *_: watcher.stop()))
        with watcher:
            outputs = scores(pixels.detach().requires_grad_())
    if convolutions:
        # A network that crops the image, or reads several views of it, has maps of those.
        first, side = convolutions[0]
        if side < pixels.shape[-1] or sum(module is first for module, _ in convolutions) > 1:
            layers.clear()
    return outputs, layers, watcher.values


def _as_layer(output: object, images: int, earlier: Sequence[_Layer]) -> _Layer | None:
    if isinstance(output, FeatureMap):
        if output.source is not None:  # The embedding's gradient does not pass through the grid.
            return _as_layer(output.source, images, earlier)
        side = math.isqrt(output.grid.shape[2])
        is_square = side**2 == output.grid.shape[2]
        return _Layer(output.grid, side, lambda values: values.mT) if is_square else None
    if not isinstance(output, Tensor) or output.shape[:1] != (images,):
        return None
    match output.shape[1:]:
        case (_, height, width) if height == width > 1:
            return _Layer(output, width, lambda values: values.flatten(2).mT)
        case (height, width, _) if height == width > 1:
            return _Layer(output, width, lambda values: values.flatten(1, 2))
        case (tokens, _):
            # Tokens are patches only if a convolution made that many. Others may be queries.
            side = math.isqrt(tokens)
            if tokens - side**2 <= _MOST_PREFIX_TOKENS and side in [
                layer.side for layer in earlier
            ]:
                return _Layer(output, side, lambda values: values[:, -(side**2) :])
    return None


class _AttentionValues(TorchFunctionMode):
    """Keeps the last attention's values, with tokens on the last axis but one.

    Libraries name and fuse their attention modules differently, but call one of two functions.
    """

    values: Tensor | None = None
    _is_on = False

    def start(self) -> None:
        self._is_on = True

    def stop(self) -> None:
        self._is_on = False

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if self._is_on and len(args) > 2:
            if func is functional.scaled_dot_product_attention and args[2].requires_grad:
                self.values = args[2]
            elif func is functional.multi_head_attention_forward and args[2].requires_grad:
                # Queries, keys and values are one tensor. A view separates the values' gradient.
                self.values = args[2].movedim(0, -2)
                args = (*args[:2], self.values.movedim(-2, 0), *args[3:])
        return func(*args, **(kwargs or {}))
