"""Sums the gradients across processes, with DistributedDataParallel.

`Trainer._accumulate` weights the processes' shares of a batch, and starts the exchange.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from clefkit.api import ClefkitError
from clefkit.distributed.group import collective_call, current_group
from clefkit.nn.device import best_device


class _TrainedWeights(nn.Module):
    """All that DDP sees of a model. It would broadcast frozen weights and buffers too."""

    def __init__(self, weights: Sequence[nn.Parameter]) -> None:
        super().__init__()
        self.weights = nn.ParameterList(weights)

    def forward(self, compute_loss: Callable[[], Tensor]) -> Tensor:
        return compute_loss()


def distributed_data_parallel(weights: Sequence[nn.Parameter]) -> Any:
    """Give `weights` the main process's values, and return the module that averages their
    gradients. Call it with a function that computes the loss."""
    # Only here: accelerate's state is a singleton, which a notebook may have set up in its own way.
    from accelerate import Accelerator, DistributedDataParallelKwargs

    # An unused parameter keeps no gradient, so AdamW skips it, as it does in one process. The
    # buckets also stay as they are, so a resumed run adds the gradients in the same order.
    ddp = DistributedDataParallelKwargs(find_unused_parameters=True, gradient_as_bucket_view=True)
    # Without `cpu`, each process under torchrun would act as if it were alone.
    accelerator = Accelerator(cpu=best_device().type == "cpu", kwargs_handlers=[ddp])
    if accelerator.num_processes != (world_size := current_group().world_size):
        raise ClefkitError(
            f"accelerate sees {accelerator.num_processes} of the {world_size} processes. Start "
            "clefkit with torchrun or --devices, and on CPUs give any Accelerator cpu=True."
        )
    accelerator.native_amp = False  # It has one precision for the process; each model has its own.
    with collective_call():
        return accelerator.prepare_model(_TrainedWeights(weights), device_placement=False)


def stored_frozen_weights(model: nn.Module) -> list[Tensor]:
    """Those that the state dict omits were read from files, and so are equal in all processes."""
    stored = model.state_dict().keys()
    weights = model.named_parameters()
    return [weight for name, weight in weights if not weight.requires_grad and name in stored]


@torch.no_grad()
def broadcast_from_main(tensors: Iterable[Tensor]) -> None:
    group = current_group()
    if group.world_size == 1:
        return
    group.barrier()  # It may wait for long, which the calls below may not.
    for tensor in tensors:
        contiguous = tensor.detach().contiguous()
        with collective_call():
            torch.distributed.broadcast(contiguous, src=0)
        tensor.copy_(contiguous)


def has_reentrant_checkpoints(loss: Tensor) -> bool:
    """Say whether the graph has reentrant activation checkpoints, inside which DDP cannot see."""
    pending, seen = [loss.grad_fn], set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            if node.name() == "CheckpointFunctionBackward":
                return True
            seen.add(node)
            pending.extend(earlier for earlier, _ in node.next_functions)
    return False


def zero_loss(weights: Sequence[nn.Parameter]) -> Tensor:
    """Return a loss that adds nothing, and has DDP average the gradients that there are."""
    return torch.stack([one.sum() for one in weights if one.grad is not None]).sum() * 0


@contextmanager
def keeping_buffers(model: nn.Module) -> Iterator[None]:
    """Undo what the block does to a model's buffers, such as BatchNorm's statistics."""
    before = [
        (layer, name, buffer, buffer.clone())
        for layer in model.modules()
        for name, buffer in layer.named_buffers(recurse=False)
    ]
    try:
        yield
    finally:
        for layer, name, buffer, value in before:
            setattr(layer, name, buffer.copy_(value))
