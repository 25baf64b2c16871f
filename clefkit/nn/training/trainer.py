"""One optimiser step, and the loss on tune: on any device, in one process or several."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from accelerate.utils import broadcast
from torch import Tensor, nn

from clefkit.api import ClefkitError, Context, TrainingOptions
from clefkit.distributed.group import collective_call, current_group
from clefkit.nn.device import make_accelerator
from clefkit.nn.images import prefetched

Inputs = Mapping[str, Tensor]
Part = tuple[int, Inputs]
"""Examples that pass through the model collective_call, after their number."""

FEWEST = 2
"""BatchNorm refuses to train on one example."""
_NUMBERS_IN_A_BUCKET = 2**24


@dataclass(frozen=True)
class Batches:
    """A split of `size` examples. `load` turns positions into keyword arguments of the model.

    It runs ahead in a thread, so all that is random belongs in the model's `forward`.
    """

    size: int
    load: Callable[[Sequence[int]], Inputs]
    lengths: Sequence[int] | None = None
    """With these, examples of like length share a batch, which saves padding."""


def cut(positions: list[int], size: int, fewest: int = FEWEST) -> list[list[int]]:
    """Cut into batches. A last one of fewer than `fewest` joins the one before."""
    batches = [positions[at : at + size] for at in range(0, len(positions), size)]
    if len(batches) > 1 and len(batches[-1]) < fewest:
        return [*batches[:-2], batches[-2] + batches[-1]]
    return batches


class Trainer:
    def __init__(self, model: nn.Module, options: TrainingOptions, context: Context) -> None:
        self.group = current_group()
        self.model = model
        self._options = options
        self._context = context
        self._part_size = math.ceil(options.batch_size / options.accumulate / self.group.world_size)
        if options.batch_size < FEWEST * options.accumulate * self.group.world_size:
            raise ClefkitError(
                f"batch_size={options.batch_size} counts all {self.group.world_size} processes, "
                f"and leaves fewer than {FEWEST} images for each part. Raise it, or use fewer."
            )
        self._accelerator = make_accelerator()
        self.device: torch.device = self._accelerator.device
        # Not wrapped in DistributedDataParallel, in which a step that runs out of memory in one
        # process cannot be tried again. Gradients are added up once a batch instead.
        self._accelerator.prepare_model(model, evaluation_mode=True)
        self._forward = torch.compile(model) if options.compile else model
        self._learning = [one for one in model.parameters() if one.requires_grad]
        self.optimizer: torch.optim.Optimizer = self._accelerator.prepare(
            torch.optim.AdamW(
                self._learning, lr=options.lr, weight_decay=options.weight_decay, fused=True
            )
        )
        self._broadcast_from_main([*model.parameters(), *model.buffers()])

    def loaded(self, data: Batches, batches: Sequence[list[int]]) -> Iterator[list[Part]]:
        """Yield this process's share of each batch, while the next one loads."""
        return prefetched(lambda batch: self._load(data, batch), batches)

    def step(self, data: Batches, batch: list[int], parts: list[Part], rate: float) -> Tensor:
        """Learn from a batch, and return the sum of this process's losses."""
        while (total := self._backward(parts, len(batch))) is None:
            self._halve_parts(max(count for count, _ in parts))
            parts = self._load(data, batch)
        try:
            self._update(rate)
        except RuntimeError as error:
            if not _is_out_of_memory(error):
                raise
            raise ClefkitError(
                f"The {self.device.type} device has no memory left for the optimiser. Choose a "
                "smaller model, or train less of it."
            ) from error
        return total

    @torch.no_grad()
    def judge(self, tune: Batches | Callable[[], float], seed: int) -> dict[str, float]:
        self.model.eval()
        torch.manual_seed(seed)
        if not isinstance(tune, Batches):
            return {"tune_score": self.group.broadcast(float(tune()))}
        positions = list(range(tune.size))
        if tune.lengths is not None:
            positions.sort(key=tune.lengths.__getitem__)
        own = cut(positions[self.group.rank :: self.group.world_size], self._part_size)
        loaded = zip(own, prefetched(tune.load, own), strict=True)
        total = sum(self._loss(inputs).item() * len(part) for part, inputs in loaded)
        return {"tune_loss": self.finite(self.group.all_reduce_sum([total])[0] / tune.size)}

    def finite(self, loss: float) -> float:
        if math.isfinite(loss):
            return loss
        remedy = "Try a lower lr."
        if self._accelerator.mixed_precision == "fp16":
            remedy += " Some models, T5 and Gemma among them, overflow in fp16: for those, set "
            remedy += "ACCELERATE_MIXED_PRECISION=no."
        raise ClefkitError(f"Training diverged: the loss is {loss}. {remedy}")

    def agree_on_buffers(self) -> None:
        """Each process has its own BatchNorm statistics. The main process's are the ones kept."""
        self._broadcast_from_main(list(self.model.buffers()))

    def release(self) -> None:
        self._accelerator.unwrap_model(self.model, keep_fp32_wrapper=False)

    def _load(self, data: Batches, batch: list[int]) -> list[Part]:
        parts = cut(batch[self.group.rank :: self.group.world_size], self._part_size)
        loaded = [(len(part), data.load(part)) for part in parts]
        if self.device.type != "cuda":
            return loaded
        with torch.cuda.device(self.device):  # This is another thread, whose device is the first.
            return [(n, {k: v.pin_memory() for k, v in inputs.items()}) for n, inputs in loaded]

    def _loss(self, inputs: Inputs) -> Tensor:
        ahead = self.device.type == "cuda"
        moved = {key: value.to(self.device, non_blocking=ahead) for key, value in inputs.items()}
        loss: Tensor = self._forward(**moved)
        return loss

    def _backward(self, parts: list[Part], batch_size: int) -> Tensor | None:
        """Return None if the device ran out of memory."""
        total = torch.zeros((), device=self.device)
        try:
            for count, inputs in parts:
                loss = self._loss(inputs)
                self._accelerator.backward(loss * count / batch_size)
                total += loss.detach() * count
        except RuntimeError as error:
            if not _is_out_of_memory(error):
                raise
            return None
        return total

    def _halve_parts(self, failed: int) -> None:
        self.optimizer.zero_grad()
        if failed < 2 * FEWEST:
            raise ClefkitError(
                f"The {self.device.type} device runs out of memory even on {failed} images at "
                "a time. Choose a smaller model or image_size, or freeze the backbone."
            )
        self._part_size = math.ceil(failed / 2)
        self._context.warn(
            f"{failed} images at a time do not fit in memory, so each batch now runs in parts of "
            f"{self._part_size}. The steps are the same, but BatchNorm sees fewer images."
        )

    def _update(self, rate: float) -> None:
        if self.group.world_size > 1:
            self._add_up_gradients()
        if self._options.clip_norm:
            self._accelerator.clip_grad_norm_(self._learning, self._options.clip_norm)
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        self.optimizer.step()
        self.optimizer.zero_grad()

    def _add_up_gradients(self) -> None:
        buckets: dict[int, list[Tensor]] = defaultdict(list)
        sizes = accumulate(one.numel() for one in self._learning)
        for one, end in zip(self._learning, sizes, strict=True):
            one.grad = torch.zeros_like(one) if one.grad is None else one.grad
            buckets[end // _NUMBERS_IN_A_BUCKET].append(one.grad)
        for gradients in buckets.values():
            sums = torch.cat([gradient.flatten() for gradient in gradients])
            with collective_call():
                torch.distributed.all_reduce(sums)
            totals = sums.split([gradient.numel() for gradient in gradients])
            for gradient, total in zip(gradients, totals, strict=True):
                gradient.copy_(total.view(gradient.shape))

    @torch.no_grad()
    def _broadcast_from_main(self, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors if self.group.world_size > 1 else ():
            whole = tensor.detach().contiguous()
            with collective_call():
                tensor.copy_(broadcast(whole))


def _is_out_of_memory(error: RuntimeError) -> bool:
    # Only CUDA has a class for it.
    return "out of memory" in str(error) or "can't allocate memory" in str(error)
