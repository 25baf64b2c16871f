"""A trial backward pass, which finds the parts of a network that would silently never train."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from clefkit.api import ClefkitError, brief_cause
from clefkit.data.ids import first_few
from clefkit.nn.user_network import UserNetwork


def check_gradients(name: str, model: UserNetwork, logits: Callable[[], Tensor]) -> None:
    """Refuse trainable weights on which the logits depend, but which get no gradient.

    Many networks have weights that the logits do not use, such as a pooler or a dropped layer.
    Those are told apart by filling them with NaN, which then does not reach the logits.
    """
    try:
        has_nan, reached = _trial(model, logits)
    except (RuntimeError, ValueError) as error:
        raise ClefkitError(
            f"The network of '{name}' fails in a trial training step: {brief_cause(error)}."
        ) from error
    if has_nan:
        return  # Training reports that.
    cut_off = []
    for part, weights in _parts_without(reached, model.network):
        # A layer that is skipped at random may get its gradient in this pass.
        has_nan, now_reached = _trial(model, logits, poisoned=weights)
        if has_nan and now_reached.isdisjoint(weights):
            cut_off.append(part)
    if cut_off:
        raise ClefkitError(
            f"The network of '{name}' has trainable parts that get no gradient, and would never "
            f"train: {first_few(cut_off)}. Look for detach(), torch.no_grad(), or checkpoint() "
            "without use_reentrant=False. To freeze a part, call its requires_grad_(False)."
        )


def _trial(
    model: UserNetwork, logits: Callable[[], Tensor], poisoned: Sequence[Tensor] = ()
) -> tuple[bool, set[Tensor]]:
    """Return whether the logits hold NaN, and the weights that got a gradient."""
    with _training_undone(model), torch.enable_grad():
        for weight in poisoned:
            weight.detach().fill_(math.nan)
        outputs = logits()
        if outputs.requires_grad:
            # Reentrant checkpointing does not work with `autograd.grad`.
            torch.autograd.backward(outputs.sum())
        reached: set[Tensor] = {weight for weight in model.parameters() if weight.grad is not None}
        return bool(outputs.isnan().any()), reached


def _parts_without(
    reached: set[Tensor], module: nn.Module, prefix: str = ""
) -> Iterator[tuple[str, Sequence[Tensor]]]:
    """Yield the largest submodules, and single parameters, in which no weight was reached."""
    for name, weight in module.named_parameters(recurse=False):
        if _is_trainable(weight) and weight not in reached:
            yield prefix + name, [weight]
    for name, child in module.named_children():
        weights = list(filter(_is_trainable, child.parameters()))
        if not reached.isdisjoint(weights):
            yield from _parts_without(reached, child, f"{prefix}{name}.")
        elif weights:
            yield prefix + name, weights


def _is_trainable(weight: Tensor) -> bool:
    return weight.requires_grad and not is_lazy(weight)


@contextmanager
def _training_undone(model: nn.Module) -> Iterator[None]:
    """Use training mode, and then restore the weights and statistics."""
    buffers = [
        (part, *one) for part in model.modules() for one in part.named_buffers(recurse=False)
    ]
    tensors = (*filter(_is_trainable, model.parameters()), *model.buffers())
    saved = [(one, one.detach().to("cpu", copy=True)) for one in tensors if not is_lazy(one)]
    model.train()
    try:
        yield
    finally:
        model.eval().zero_grad()
        for tensor, values in saved:
            tensor.detach().copy_(values)
        for part, name, buffer in buffers:
            setattr(part, name, buffer)
