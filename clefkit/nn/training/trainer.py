"""The optimiser step, with the gradient sum across processes, and evaluation on the tune split."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from accelerate.utils import broadcast
from torch import Tensor, nn
from torch.optim import AdamW, Optimizer

from clefkit.api import ClefkitError, Context, TrainingOptions
from clefkit.distributed.group import collective_call, current_group
from clefkit.nn.device import is_out_of_memory, make_accelerator
from clefkit.nn.images import prefetched

Inputs = Mapping[str, Tensor]
MicroBatch = tuple[int, Inputs]
"""A micro-batch: its size and its inputs."""

MIN_BATCH_SIZE = 2  # BatchNorm cannot train on one example.
_BUCKET_ELEMENTS = 2**24


@dataclass(frozen=True)
class Batches:
    """A split of `size` examples. `load` maps a batch's indices to the model's keyword arguments.

    `load` runs ahead in another thread, so put all randomness in the model's `forward`.
    """

    size: int
    load: Callable[[Sequence[int]], Inputs]
    lengths: Sequence[int] | None = None
    """If given, examples of similar length share a batch, which saves padding."""


def batched(indices: list[int], size: int, min_size: int = MIN_BATCH_SIZE) -> list[list[int]]:
    """Split into batches of `size`. A last batch smaller than `min_size` joins the one before."""
    batches = [indices[at : at + size] for at in range(0, len(indices), size)]
    if len(batches) > 1 and len(batches[-1]) < min_size:
        return [*batches[:-2], batches[-2] + batches[-1]]
    return batches


class Trainer:
    def __init__(self, model: nn.Module, options: TrainingOptions, context: Context) -> None:
        self.group = current_group()
        self.model = model
        self.options = options
        self.context = context
        world_size = self.group.world_size
        self._micro_batch_size = math.ceil(options.batch_size / options.accumulate / world_size)
        if options.batch_size < MIN_BATCH_SIZE * options.accumulate * world_size:
            raise ClefkitError(
                f"batch_size={options.batch_size} over {world_size} processes gives micro-batches "
                f"of fewer than {MIN_BATCH_SIZE} images. Raise it, or use fewer processes."
            )
        self._accelerator = make_accelerator()
        self.device: torch.device = self._accelerator.device
        # DistributedDataParallel could not retry a step that runs out of memory in one process.
        # So the model is not wrapped, and `_all_reduce_gradients` sums the gradients once a batch.
        self._accelerator.prepare_model(model, evaluation_mode=True)
        self._forward = torch.compile(model) if options.compile else model
        self._trainable = [param for param in model.parameters() if param.requires_grad]
        adamw = AdamW(self._trainable, lr=options.lr, weight_decay=options.weight_decay, fused=True)
        self.optimizer: Optimizer = self._accelerator.prepare(adamw)
        self._broadcast_from_main([*model.parameters(), *model.buffers()])

    def load(self, data: Batches, batch: list[int]) -> list[MicroBatch]:
        """Return this process's share of a batch, as micro-batches."""
        loaded = [(len(indices), data.load(indices)) for indices in self._shard(batch)]
        if self.device.type != "cuda":
            return loaded
        with torch.cuda.device(self.device):  # The prefetching thread would otherwise use GPU 0.
            return [(n, {k: v.pin_memory() for k, v in inputs.items()}) for n, inputs in loaded]

    def step(self, data: Batches, batch: list[int], loaded: list[MicroBatch], lr: float) -> Tensor:
        """Take one optimiser step, and return the loss summed over this process's examples."""
        while (total := self._backward(loaded, len(batch))) is None:
            self._halve_micro_batches(max(size for size, _ in loaded))
            loaded = self.load(data, batch)
        try:
            self._update(lr)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            raise ClefkitError(
                f"The {self.device.type} device has no memory left for the optimiser. Choose a "
                "smaller model, or train less of it."
            ) from error
        return total

    @torch.no_grad()
    def evaluate(self, tune: Batches | Callable[[], float], seed: int) -> dict[str, float]:
        self.model.eval()
        torch.manual_seed(seed)
        if not isinstance(tune, Batches):
            return {"tune_score": self.group.broadcast(float(tune()))}
        order = list(range(tune.size))
        if tune.lengths is not None:
            order.sort(key=tune.lengths.__getitem__)
        batches = self._shard(order)
        loaded = zip(batches, prefetched(tune.load, batches), strict=True)
        total = sum(self._loss(inputs).item() * len(batch) for batch, inputs in loaded)
        return {"tune_loss": self.require_finite(self.group.all_reduce_sum([total])[0] / tune.size)}

    def require_finite(self, loss: float) -> float:
        if math.isfinite(loss):
            return loss
        remedy = "Try a lower lr."
        if self._accelerator.mixed_precision == "fp16":
            remedy += " Some models, T5 and Gemma among them, overflow in fp16: for those, set "
            remedy += "ACCELERATE_MIXED_PRECISION=no."
        raise ClefkitError(f"Training diverged: the loss is {loss}. {remedy}")

    def broadcast_buffers(self) -> None:
        """Give every process the main one's buffers, as each has its own BatchNorm statistics."""
        self._broadcast_from_main(list(self.model.buffers()))

    def unwrap(self) -> None:
        self._accelerator.unwrap_model(self.model, keep_fp32_wrapper=False)

    def _shard(self, indices: list[int]) -> list[list[int]]:
        return batched(indices[self.group.rank :: self.group.world_size], self._micro_batch_size)

    def _loss(self, inputs: Inputs) -> Tensor:
        is_cuda = self.device.type == "cuda"
        moved = {key: value.to(self.device, non_blocking=is_cuda) for key, value in inputs.items()}
        loss: Tensor = self._forward(**moved)
        return loss

    def _backward(self, micro_batches: list[MicroBatch], batch_size: int) -> Tensor | None:
        """Accumulate gradients. Return the summed loss, or None if the device ran out of memory."""
        total = torch.zeros((), device=self.device)
        try:
            for size, inputs in micro_batches:
                loss = self._loss(inputs)
                self._accelerator.backward(loss * size / batch_size)
                total += loss.detach() * size
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            return None
        return total

    def _halve_micro_batches(self, failed: int) -> None:
        self.optimizer.zero_grad()
        if failed < 2 * MIN_BATCH_SIZE:
            raise ClefkitError(
                f"The {self.device.type} device runs out of memory even on {failed} images at "
                "a time. Choose a smaller model or image_size, or freeze the backbone."
            )
        self._micro_batch_size = math.ceil(failed / 2)
        self.context.warn(
            f"{failed} images at a time do not fit in memory, so each batch now runs in parts of "
            f"{self._micro_batch_size}. The steps are the same, but BatchNorm sees fewer images."
        )

    def _update(self, lr: float) -> None:
        if self.group.world_size > 1:
            self._all_reduce_gradients()
        if self.options.clip_norm:
            self._accelerator.clip_grad_norm_(self._trainable, self.options.clip_norm)
        for param_group in self.optimizer.param_groups:
            param_group["lr"] = lr
        self.optimizer.step()
        self.optimizer.zero_grad()

    def _all_reduce_gradients(self) -> None:
        """Sum the gradients across processes, with one call for each bucket of parameters."""
        buckets: dict[int, list[Tensor]] = defaultdict(list)
        ends = accumulate(param.numel() for param in self._trainable)
        for param, end in zip(self._trainable, ends, strict=True):
            param.grad = torch.zeros_like(param) if param.grad is None else param.grad
            buckets[end // _BUCKET_ELEMENTS].append(param.grad)
        for gradients in buckets.values():
            sums = torch.cat([gradient.flatten() for gradient in gradients])
            with collective_call():
                torch.distributed.all_reduce(sums)
            totals = sums.split([gradient.numel() for gradient in gradients])
            for gradient, total in zip(gradients, totals, strict=True):
                gradient.copy_(total.view(gradient.shape))

    @torch.no_grad()
    def _broadcast_from_main(self, tensors: Sequence[Tensor]) -> None:
        if self.group.world_size > 1:
            for tensor in tensors:
                contiguous = tensor.detach().contiguous()
                with collective_call():
                    tensor.copy_(broadcast(contiguous))
