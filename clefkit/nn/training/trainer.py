"""Takes optimiser steps, in mixed precision and across processes, and evaluates on tune."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from clefkit.api import ClefkitError, Context, TrainingOptions, UsageError
from clefkit.distributed.group import collective_call, current_group, including_collective_calls
from clefkit.nn.device import best_device, device_name, is_out_of_memory
from clefkit.nn.generation.search import NonFiniteLogitsError
from clefkit.nn.images import prefetched
from clefkit.nn.precision import autocast, choose_precision
from clefkit.nn.training.batches import Batches, BatchSplitter, Inputs
from clefkit.nn.training.schedule import WeightAverage, make_optimizer

MicroBatch = tuple[int, Inputs]
"""A micro-batch: the number of examples that it counts for, and its inputs."""
Tune = Batches | Callable[[], float | Mapping[str, float]]

_LOWEST_LOSS_SCALE = 2**-16  # The scale halves at each step whose gradients are not finite.
_FP16_REMEDY = "Some models, Gemma among them, overflow in fp16: for those, set precision=fp32."


class Trainer:
    """Holds a model on its device, with its optimiser, its loss scale and its average."""

    def __init__(self, model: nn.Module, options: TrainingOptions, context: Context) -> None:
        self.group = current_group()
        self.model = model
        self.options = options
        self.context = context
        self.splitter = BatchSplitter(model, options, context)
        self.device = best_device()
        if self.device.type == "cuda":  # By number, as each thread has its own current card.
            self.device = torch.device("cuda", torch.cuda.current_device())
        self._dtype = choose_precision("model", model, context)
        if len(set(self.group.all_gather(str(self._dtype)))) > 1:
            raise UsageError(
                "The processes' devices differ in their fastest precision. State one that all of "
                "them have, such as precision=fp32."
            )
        model.to(self.device)
        self._forward: Callable[..., Tensor] = torch.compile(model) if options.compile else model
        self._trainable = [param for param in model.parameters() if param.requires_grad]
        self.optimizer = make_optimizer(model, options)
        self._lr_ratios = [float(group["lr"]) / options.lr for group in self.optimizer.param_groups]
        self.average = WeightAverage(model, options.ema)
        self._is_fp16 = self._dtype == torch.float16
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=self._is_fp16)
        self._ddp: Any = None
        self._averages_after_backward = False

    def join(self, data: Batches, micro_batch_limit: int | None) -> None:
        """Settle the micro-batch size, and give all processes the main one's model."""
        self.splitter.agree(micro_batch_limit)
        if self.group.world_size == 1:
            return
        # A process cannot repeat a backward pass that the others have joined, so try one first.
        batches = self.splitter.batches(list(range(data.size)))
        while True:
            shares = map(self.splitter.micro_batches, (batches[0], batches[-1]))
            size = max((len(indices) for share in shares for indices in share), default=1)
            if self._fits_in_memory(data.load(data.shortest_first()[-size:])):
                break
            self.splitter.shrink(size)
        self.splitter.agree()
        self._averages_after_backward = any(self.group.all_gather(self._averages_after_backward))
        self._ddp = _distributed_data_parallel(self._trainable)
        _broadcast_from_main(_stored_frozen_weights(self.model))
        self.broadcast_buffers()

    def load(self, data: Batches, batch: list[int]) -> list[MicroBatch]:
        """Return this process's share of a batch, as micro-batches."""
        loaded = [(len(part), data.load(part)) for part in self.splitter.micro_batches(batch)]
        # A process with no share must still take part in the backward pass.
        loaded = loaded or [(0, data.load(batch[:1]))]
        if self.device.type != "cuda":
            return loaded
        with torch.cuda.device(self.device):  # The prefetching thread would otherwise use GPU 0.
            return [(n, {k: v.pin_memory() for k, v in inputs.items()}) for n, inputs in loaded]

    def step(
        self, data: Batches, batch: list[int], loaded: list[MicroBatch], lr: float, seed: int
    ) -> Tensor | None:
        """Take one optimiser step, and return the loss summed over this process's examples.

        In fp16, a batch whose loss overflows changes nothing, and gives None. The loss scale stays
        too: it is not the cause, and would halve faster than it grows back.
        """
        restore_buffers = _saved_buffers(self.model) if self._is_fp16 else None
        previewed = False
        while True:
            sizes = [len(part) for part in self.splitter.micro_batches(batch)] or [0]
            if sizes != [size for size, _ in loaded]:  # The size shrank after they were loaded.
                loaded = self.load(data, batch)
            if not previewed or self.group.world_size == 1:  # Other processes would not repeat it.
                previewed = self._preview(data, loaded, seed)
            if previewed and (total := self._accumulate(loaded, len(batch), seed)) is not None:
                break
            self.optimizer.zero_grad()
            self.splitter.shrink(max(sizes))
        if restore_buffers and not math.isfinite(self.group.all_reduce_sum([total.item()])[0]):
            restore_buffers()  # BatchNorm's statistics have overflowed as well.
            self.optimizer.zero_grad()
            return None
        try:
            self._update(lr)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            raise _no_memory_for_optimiser() from error
        return total

    def first_step(
        self, data: Batches, batch: list[int], loaded: list[MicroBatch], lr: float, seed: int
    ) -> Tensor | None:
        """Repeat `step` until the loss scale suits the gradients.

        In fp16 a step that overflows is skipped, so a short training could skip them all.
        """
        while True:
            scale = self.scaler.get_scale()
            total = self.step(data, batch, loaded, lr, seed)
            if not _LOWEST_LOSS_SCALE <= self.scaler.get_scale() < scale:
                return total

    @torch.no_grad()
    def evaluate(self, tune: Tune, seed: int) -> dict[str, float]:
        """Return `tune_loss`, or each value that the function `tune` gives, as `tune_NAME`."""
        self.model.eval()
        torch.manual_seed(seed)
        if not isinstance(tune, Batches):
            values = found if isinstance(found := tune(), Mapping) else {"score": found}
            if "score" not in values:
                raise ClefkitError("The function `tune` must name one of its values `score`.")
            return self.group.broadcast({f"tune_{key}": float(values[key]) for key in values})
        batches = self.splitter.micro_batches(tune.shortest_first())
        loaded = zip(batches, prefetched(tune.load, batches), strict=True)
        own = [(self._loss(self._forward, inputs).item(), len(at)) for at, inputs in loaded]
        losses = [loss for share in self.group.all_gather(own) for loss in share]
        finite = [(loss, size) for loss, size in losses if math.isfinite(loss)]
        counted = finite if self._is_fp16 and 2 * len(finite) > len(losses) else losses
        mean = sum(loss * size for loss, size in counted) / sum(size for _, size in counted)
        return {"tune_loss": self.require_finite(mean)}

    def require_finite(self, loss: float) -> float:
        """Return the loss, or raise if training has diverged."""
        if math.isfinite(loss) and self.scaler.get_scale() >= _LOWEST_LOSS_SCALE:
            return loss
        raise self.divergence(
            "the gradients overflow" if math.isfinite(loss) else f"the loss is {loss}"
        )

    def divergence(self, problem: str) -> ClefkitError:
        remedy = {
            torch.float32: "Try a lower lr.",
            torch.bfloat16: "Try a lower lr, or precision=fp32.",
            torch.float16: f"Try a lower lr. {_FP16_REMEDY}",
        }[self._dtype]
        return ClefkitError(f"Training diverged: {problem}. {remedy}")

    def broadcast_buffers(self) -> None:
        """Give every process the main one's buffers, as each has its own BatchNorm statistics."""
        _broadcast_from_main([*self.model.buffers(), *self.average.tensors.values()])

    def release(self) -> None:
        """Free the memory that only training needs, even if a traceback keeps this object."""
        self.optimizer.zero_grad()
        self.optimizer.state.clear()
        self.average.tensors.clear()
        self._ddp, self._forward = None, self.model
        if self.device.type == "cuda":
            torch.cuda.empty_cache()

    def _loss(self, forward: Callable[..., Tensor], inputs: Inputs) -> Tensor:
        is_cuda = self.device.type == "cuda"
        moved = {key: value.to(self.device, non_blocking=is_cuda) for key, value in inputs.items()}
        try:
            with autocast(self._dtype):
                return forward(**moved).float()
        except NonFiniteLogitsError:  # In sampling captions for a reward.
            if not self._is_fp16:
                raise
            return torch.stack([weight.sum() for weight in self._trainable]).sum() * math.nan

    def _fits_in_memory(self, inputs: Inputs) -> bool:
        """Try a backward pass beside all that a step holds, and leave no trace in the model."""
        copies = 2 if self.optimizer.state else 4  # DDP's buckets, gradients, and AdamW's moments.
        reserved, restore_buffers = None, _saved_buffers(self.model)
        try:
            reserved = [torch.empty_like(weight) for weight in self._trainable * (copies - 1)]
            for weight in self._trainable:
                weight.grad = torch.zeros_like(weight)
            loss = self._loss(self.model.train(), inputs)
            self._averages_after_backward = _has_reentrant_checkpoints(loss)
            loss.backward()
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            if reserved is None:
                raise _no_memory_for_optimiser() from error
            return False
        finally:
            restore_buffers()
            self.optimizer.zero_grad()
        return True

    def _reseed(self, seed: int, part: int) -> None:
        """Seed a micro-batch, so that its preview and its real pass have the same augmentation."""
        seed += part * self.group.world_size  # The processes' seeds are consecutive.
        # `torch.manual_seed` would queue a call, with a stack trace, for each absent device type.
        is_cpu = self.device.type == "cpu"
        (torch.default_generator.manual_seed if is_cpu else torch.manual_seed)(seed)

    @torch.no_grad()
    def _preview(self, data: Batches, micro_batches: list[MicroBatch], seed: int) -> bool:
        """Run the batches' `preview`, if they have one. Return False if memory ran out."""
        if data.preview is None:
            return True
        is_divided = self.group.world_size > 1 or len(micro_batches) > 1
        restore_buffers = _saved_buffers(self.model)
        try:
            with data.preview():
                for part, (size, inputs) in enumerate(micro_batches):
                    if size and is_divided:
                        self._reseed(seed, part)
                        self._loss(self.model, inputs)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            return False
        finally:
            restore_buffers()
        return True

    def _accumulate(
        self, micro_batches: list[MicroBatch], batch_size: int, seed: int
    ) -> Tensor | None:
        """Accumulate gradients. Return the summed loss, or None if the device ran out of memory."""
        total = torch.zeros((), device=self.device)
        # DDP averages over the processes, whose shares of the batch may differ in size.
        weight_of_example = self.group.world_size / batch_size
        passes = [
            (size, partial(self._loss, self._forward, inputs)) for size, inputs in micro_batches
        ]
        if self._averages_after_backward:
            passes.append((0, partial(_zero_loss, self._trainable)))
        for number, (size, compute_loss) in enumerate(passes, start=1):
            averages = self._ddp is not None and number == len(passes)
            loss = None
            self._reseed(seed, number - 1)
            try:
                with self._ddp.no_sync() if self._ddp and not averages else nullcontext():
                    loss = self._ddp(compute_loss) if self._ddp else compute_loss()
                    with including_collective_calls():
                        self.scaler.scale(loss * (size * weight_of_example)).backward()
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                if averages and loss is not None:
                    raise ClefkitError(
                        f"Training ran out of memory on {device_name()} while the processes were "
                        "exchanging gradients, so the step cannot be tried again. Free the "
                        "device of other programs and repeat the command, or raise accumulate."
                    ) from error
                return None
            total += loss.detach() * size
        return total

    def _update(self, lr: float) -> None:
        if self.options.clip_norm:
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self._trainable, self.options.clip_norm)
        for param_group, ratio in zip(self.optimizer.param_groups, self._lr_ratios, strict=True):
            param_group["lr"] = lr * ratio
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()


def _no_memory_for_optimiser() -> ClefkitError:
    return ClefkitError(
        f"There is no memory left for the optimiser on {device_name()}. Choose a smaller model, "
        "or train less of it."
    )


class _TrainedWeights(nn.Module):
    """All that DDP sees of a model. It would broadcast frozen weights and buffers too."""

    def __init__(self, weights: Sequence[nn.Parameter]) -> None:
        super().__init__()
        self.weights = nn.ParameterList(weights)

    def forward(self, compute_loss: Callable[[], Tensor]) -> Tensor:
        return compute_loss()


def _distributed_data_parallel(weights: Sequence[nn.Parameter]) -> Any:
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


def _stored_frozen_weights(model: nn.Module) -> list[Tensor]:
    """Return the state dict's frozen weights. The rest come from files, so all processes agree."""
    stored = model.state_dict().keys()
    weights = model.named_parameters()
    return [weight for name, weight in weights if not weight.requires_grad and name in stored]


@torch.no_grad()
def _broadcast_from_main(tensors: Iterable[Tensor]) -> None:
    group = current_group()
    if group.world_size == 1:
        return
    group.barrier()  # It may wait for long, which the calls below may not.
    for tensor in tensors:
        contiguous = tensor.detach().contiguous()
        with collective_call():
            torch.distributed.broadcast(contiguous, src=0)
        tensor.copy_(contiguous)


def _has_reentrant_checkpoints(loss: Tensor) -> bool:
    """Say whether the graph has reentrant activation checkpoints, inside which DDP cannot see."""
    pending, seen = [loss.grad_fn], set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            if node.name() == "CheckpointFunctionBackward":
                return True
            seen.add(node)
            pending.extend(earlier for earlier, _ in node.next_functions)
    return False


def _zero_loss(weights: Sequence[nn.Parameter]) -> Tensor:
    """Return a loss that adds nothing, and has DDP average the gradients that there are."""
    return torch.stack([weight.sum() for weight in weights if weight.grad is not None]).sum() * 0


def _saved_buffers(model: nn.Module) -> Callable[[], None]:
    """Return a function that restores a model's buffers, such as BatchNorm's statistics."""
    before = [
        (layer, name, buffer, buffer.clone())
        for layer in model.modules()
        for name, buffer in layer.named_buffers(recurse=False)
    ]

    def restore() -> None:
        for layer, name, buffer, value in before:
            setattr(layer, name, buffer.copy_(value))

    return restore
