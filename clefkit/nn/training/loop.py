"""The training loop: epochs, the learning-rate schedule, early stopping and resuming."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import nn

from clefkit.api import ClefkitError, Context, TrainingOptions
from clefkit.nn.images import prefetched
from clefkit.nn.training.checkpoint import TrainingState, load_checkpoint, save_checkpoint, snapshot
from clefkit.nn.training.signals import DeferredSignals
from clefkit.nn.training.trainer import MIN_BATCH_SIZE, Batches, Trainer, batched

# Counts calls of `train`: one fit may train several models, and each needs its own checkpoint.
_CALLS: WeakKeyDictionary[Context, int] = WeakKeyDictionary()
_BATCHES_SORTED_TOGETHER = 32
_SECONDS_BETWEEN_CHECKPOINTS = 120
_STEPS_BETWEEN_LOSS_CHECKS = 50  # Reading the loss makes the CPU wait for the device.


def train(
    model: nn.Module,
    *,
    train: Batches,
    tune: Batches | Callable[[], float],
    options: TrainingOptions,
    seed: int,
    context: Context,
    judge_start: bool = False,
    after_epoch: Callable[[Sequence[Mapping[str, float]]], None] | None = None,
) -> None:
    """Train a model whose `forward` returns a batch's mean loss, and leave it at its best epoch.

    The best epoch has the lowest loss on `tune`, or the highest score if `tune` is a function.
    With `judge_start`, the starting weights are evaluated too, as epoch 0. `after_epoch` gets the
    results of all epochs so far. Any state that it changes must be in the model's buffers.

    An interrupted call resumes from its last checkpoint, and reaches the same weights. A final fit
    on all labelled data ignores `tune`, and stops at the epoch that was best in the first fit.
    """
    trainer = Trainer(model, options, context)
    call = _CALLS[context] = _CALLS.get(context, 0) + 1
    suffix = f"_{call}" if call > 1 else ""
    fixed_epochs: int | None = context.rehearsal.get(f"best_epoch{suffix}")
    checkpoint = trainer.group.broadcast(context.scratch / f"checkpoint-{call}.safetensors")
    state = load_checkpoint(checkpoint, model, trainer.optimizer)
    trainer.group.barrier()

    def save() -> None:
        if trainer.group.is_main:
            save_checkpoint(checkpoint, model, trainer.optimizer, state)

    def end_epoch(epoch: int, results: dict[str, float]) -> None:
        trainer.broadcast_buffers()
        if fixed_epochs is None:
            results |= trainer.evaluate(tune, seed)
        state.end_epoch({"epoch": epoch, **results})
        if state.best_epoch == epoch:
            state.best_weights = snapshot(model)
        if after_epoch and epoch:
            after_epoch(state.history)
        save()
        figures = (f"{name.replace('_', ' ')} {value:.4f}" for name, value in results.items())
        context.note(f"  epoch {epoch}/{options.epochs}: {', '.join(figures)}")

    if state.steps:
        context.note(f"Resuming epoch {state.epochs_done + 1} after step {state.steps:,}.")
    elif state.history:
        context.note(f"Resuming after epoch {state.epochs_done}.")
    elif judge_start and fixed_epochs is None:
        end_epoch(0, {})
    epochs = _EpochRunner(trainer, train, seed, state, save)
    while not _finished(state, options, fixed_epochs):
        end_epoch(state.epochs_done + 1, {"train_loss": epochs.train_epoch()})
    trainer.unwrap()
    if state.best_weights:
        model.load_state_dict(state.best_weights)
    model.eval()
    context.record(**{f"history{suffix}": state.history, f"best_epoch{suffix}": state.best_epoch})


def learning_rate(options: TrainingOptions, step: int, total_steps: int) -> float:
    if step < options.warmup_steps:
        return options.lr * (step + 1) / options.warmup_steps
    progress = (step - options.warmup_steps) / max(1, total_steps - options.warmup_steps - 1)
    return options.lr * (1 - (1 - options.lr_decay) * progress)


def _finished(state: TrainingState, options: TrainingOptions, fixed_epochs: int | None) -> bool:
    done = state.epochs_done
    if fixed_epochs is not None:
        return done >= fixed_epochs
    stops_early = done >= options.min_epochs and done - state.best_epoch >= options.patience
    return done >= options.epochs or stops_early


@dataclass
class _EpochRunner:
    trainer: Trainer
    data: Batches
    seed: int
    state: TrainingState
    save: Callable[[], None]

    def train_epoch(self) -> float:
        """Train one epoch, or the rest of an interrupted one, and return its mean loss."""
        state, trainer, group = self.state, self.trainer, self.trainer.group
        epoch, options = state.epochs_done + 1, trainer.options
        rng = np.random.default_rng([self.seed, epoch])
        batches = self._shuffled(rng)
        # Each step has its own seed, so a checkpoint need not store the RNG state.
        seeds = rng.integers(2**62, size=len(batches)).tolist()
        remaining = batches[state.steps :]
        load = partial(trainer.load, self.data)
        loss = torch.tensor(state.loss if group.is_main else 0.0, device=trainer.device)
        saved_at = time.monotonic()
        trainer.model.train()
        bar = trainer.context.progress(f"  epoch {epoch}/{options.epochs}", self.data.size)
        with bar as advance, DeferredSignals() as signals:
            advance(self.data.size - sum(map(len, remaining)))
            for batch, micro_batches in zip(remaining, prefetched(load, remaining), strict=True):
                _reseed(seeds[state.steps] + group.rank, trainer.device)
                step = (epoch - 1) * len(batches) + state.steps
                lr = learning_rate(options, step, options.epochs * len(batches))
                loss += trainer.step(self.data, batch, micro_batches, lr)
                state.steps += 1
                advance(len(batch))
                overdue = time.monotonic() - saved_at >= _SECONDS_BETWEEN_CHECKPOINTS
                stop, due = group.all_reduce_sum([bool(signals.received), overdue])
                if stop or due or state.steps % _STEPS_BETWEEN_LOSS_CHECKS == 0:
                    state.loss = trainer.require_finite(group.all_reduce_sum([loss.item()])[0])
                if stop or due:
                    self.save()
                    group.barrier()  # If another process ended first, torchrun would kill the save.
                    saved_at = time.monotonic()
                if stop:
                    break
        if state.steps < len(batches):
            raise KeyboardInterrupt  # Another process got the signal, or its handler did not raise.
        return trainer.require_finite(group.all_reduce_sum([loss.item()])[0]) / self.data.size

    def _shuffled(self, rng: np.random.Generator) -> list[list[int]]:
        size, lengths = self.trainer.options.batch_size, self.data.lengths
        min_size = MIN_BATCH_SIZE * self.trainer.group.world_size
        if self.data.size < min_size:
            raise ClefkitError(f"Training needs {min_size} examples, and has {self.data.size}.")
        indices = rng.permutation(self.data.size).tolist()
        if lengths is None:
            return batched(indices, size, min_size)
        pools = batched(indices, size * _BATCHES_SORTED_TOGETHER)
        by_length = [index for pool in pools for index in sorted(pool, key=lengths.__getitem__)]
        batches = batched(by_length, size, min_size)
        return [batches[at] for at in rng.permutation(len(batches))]


def _reseed(seed: int, device: torch.device) -> None:
    # `torch.manual_seed` would queue a call, with a stack trace, for each absent type of device.
    (torch.default_generator.manual_seed if device.type == "cpu" else torch.manual_seed)(seed)
