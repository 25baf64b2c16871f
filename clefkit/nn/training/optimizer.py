"""Makes a model's optimiser, and turns its state into tensors and JSON for a checkpoint."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from clefkit.api import ClefkitError, TrainingOptions, UsageError


def make_optimizer(model: nn.Module, options: TrainingOptions) -> Optimizer:
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    rates = [(trained, options.lr)]
    if options.backbone_lr:
        backbone = _trained_backbone_weights(model)
        rates = [
            ([weight for weight in trained if weight not in backbone], options.lr),
            ([weight for weight in trained if weight in backbone], options.backbone_lr),
        ]
    groups = [
        {"params": weights, "lr": lr, "weight_decay": options.weight_decay}
        for weights, lr in rates
        if weights
    ]
    optimizer = options.make_optimizer(groups)
    if not isinstance(optimizer, Optimizer):
        raise ClefkitError(
            f"make_optimizer must return one torch optimiser, not a {type(optimizer).__name__}."
        )
    if left_out := set(trained).difference(*(one["params"] for one in optimizer.param_groups)):
        name = next(name for name, weight in model.named_parameters() if weight in left_out)
        raise ClefkitError(
            f"The optimiser from make_optimizer leaves out {len(left_out)} of the trained tensors, "
            f"such as {name}. Pass it every group, or freeze those with requires_grad_(False)."
        )
    return optimizer


def _trained_backbone_weights(model: nn.Module) -> set[nn.Parameter]:
    weights = {
        weight
        for name, module in model.named_modules(remove_duplicate=False)
        if name.rpartition(".")[2] == "backbone" or getattr(module, "is_backbone", False)
        for weight in module.parameters()
        if weight.requires_grad
    }
    if not weights:
        raise UsageError(
            "backbone_lr cannot be used: the model's backbone is frozen, or it has none (a "
            "clefkit.nn.Backbone, or a submodule called `backbone`). Unfreeze it, or set only lr."
        )
    return weights


def pack_state(optimizer: Optimizer, tensors: dict[str, Tensor]) -> dict[str, Any]:
    """Add the optimiser's tensors to `tensors`, and return the rest of its state as JSON."""
    stored = optimizer.state_dict()
    # Some optimisers, such as Prodigy, keep running estimates in their groups.
    groups = [
        {key: value for key, value in group.items() if isinstance(value, Tensor | int | float)}
        for group in stored["param_groups"]
    ]
    return {
        "state": _pack(stored["state"], "optimizer", tensors),
        "groups": _pack(groups, "groups", tensors),
    }


def restore_state(
    optimizer: Optimizer, packed: Mapping[str, Any] | None, tensors: Mapping[str, Tensor]
) -> None:
    """Load what `pack_state` gave. An older checkpoint has only AdamW's tensors."""
    stored: dict[str, Any] = optimizer.state_dict() | {"state": {}}
    if packed:
        stored["state"] = _unpack(packed["state"], tensors)
        for group, numbers in zip(stored["param_groups"], packed["groups"], strict=True):
            group.update(_unpack(numbers, tensors))
    else:
        for key in (key for key in tensors if key.startswith("optimizer/")):
            _, index, name = key.split("/")
            stored["state"].setdefault(int(index), {})[name] = tensors[key].clone()
    optimizer.load_state_dict(stored)
    for weight, state in optimizer.state.items():
        for name, value in state.items() if isinstance(weight, Tensor) else ():
            # Fused kernels ignore strides, so moments must have their weight's memory layout.
            if isinstance(value, Tensor) and value.dim() and value.shape == weight.shape:
                state[name] = torch.empty_like(weight, dtype=value.dtype).copy_(value)


def _pack(value: Any, name: str, tensors: dict[str, Tensor]) -> Any:
    if isinstance(value, Tensor):
        tensors[name] = value.detach().cpu().contiguous()
        return {"tensor": name}
    if isinstance(value, dict):  # As pairs, since JSON's keys can only be text.
        pairs = [[key, _pack(item, f"{name}/{key}", tensors)] for key, item in value.items()]
        return {"dict": pairs}
    if isinstance(value, list | tuple):
        return [_pack(item, f"{name}/{at}", tensors) for at, item in enumerate(value)]
    if isinstance(value, int | float | str | None):
        return value
    raise ClefkitError(
        f"The optimiser's state has a {type(value).__name__} at {name}, and a checkpoint holds "
        "only tensors, numbers, text, lists and dicts."
    )


def _unpack(value: Any, tensors: Mapping[str, Tensor]) -> Any:
    if isinstance(value, list):
        return [_unpack(item, tensors) for item in value]
    if not isinstance(value, dict):
        return value
    if "tensor" in value:
        return tensors[value["tensor"]].clone()
    return {key: _unpack(item, tensors) for key, item in value["dict"]}
