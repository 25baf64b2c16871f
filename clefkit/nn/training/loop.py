"""The training loop: epochs, early stopping and resuming."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal, TypeAlias
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import nn

from clefkit.api import Context, TrainingOptions
from clefkit.api.plugin import inherited_options
from clefkit.nn.images import prefetched
from clefkit.nn.training.batches import Batches, batched
from clefkit.nn.training.checkpoint import (
    TrainingState,
    distinct_weights,
    load_checkpoint,
    restore_weights,
    save_checkpoint,
)
from clefkit.nn.training.schedule import History, learning_rate
from clefkit.nn.training.signals import DeferredSignals
from clefkit.nn.training.timing import time_training
from clefkit.nn.training.trainer import Trainer, Tune

_Unit: TypeAlias = Literal["step", "epoch"]

# Counts calls of `train`: one fit may train several models, and each needs its own checkpoint.
_CALLS: WeakKeyDictionary[Context, int] = WeakKeyDictionary()
_BATCHES_SORTED_TOGETHER = 32
_SECONDS_BETWEEN_CHECKPOINTS = 120
_SECONDS_OF_A_QUICK_SAVE = 6  # Slower saves are spaced further apart, to take 5% of the time.
_STEPS_BETWEEN_LOSS_CHECKS = 50  # Reading the loss makes the CPU wait for the device.
_RECENT_STEPS = 50  # Overflow has come to stay once it takes more than half of so many.


def train(
    model: nn.Module,
    *,
    train: Batches,
    tune: Tune,
    options: TrainingOptions,
    seed: int,
    context: Context,
    judge_start: bool = False,
    after_epoch: Callable[[Sequence[Mapping[str, float]]], None] | None = None,
) -> None:
    """Train a model whose `forward` returns a batch's mean loss, and leave it at its best epoch.

    The best epoch has the lowest loss on `tune`, or the highest score if `tune` is a function. That
    may return several values by name: `score` picks the epoch, and each is logged as `tune_NAME`.
    With `judge_start`, the starting weights are evaluated too, as epoch 0. `after_epoch` gets the
    results of all epochs so far. Any state that it changes must be in the model's buffers. With
    `ema`, the averaged weights are the ones that are evaluated and kept.

    `forward` runs under autocast, at the option `precision`. A function `tune` is called outside
    autocast and in every process, so it can use `map_over_processes`.

    An interrupted call resumes from its last checkpoint, and reaches the same weights. A final fit
    on all labelled data ignores `tune`, and stops at the epoch that was best in the first fit. In
    the trial before a build, it takes one step.

    A score that is still 0, as BLEU's can be at first, does not stop the training. Several
    processes take the same steps as one, up to rounding, unless the model has dropout, augmentation
    or BatchNorm layers that are trained.
    """
    options = inherited_options(options)
    timing = partial(time_training, data=train, options=options, judges_start=judge_start)
    if context.is_trial:
        train = replace(train, size=min(train.size, options.batch_size), lengths=None)
        one_step = {"epochs": 1, "min_epochs": 0, "compile": False}
        options, judge_start = options.model_copy(update=one_step), False
    trainer = Trainer(model, options, context)
    context.networks.trained_layers.update(model.modules())
    call = _CALLS[context] = _CALLS.get(context, 0) + 1
    suffix = f"_{call}" if call > 1 else ""
    fixed_epochs: int | None = context.rehearsal.get(f"best_epoch{suffix}")
    path = trainer.group.broadcast(context.scratch / f"checkpoint-{call}.safetensors")
    state = load_checkpoint(path, trainer)
    checkpoints = _Checkpoints(path, trainer, state)

    def log(values: Mapping[str, float], step: int, unit: _Unit) -> None:
        named = {name + suffix: value for name, value in values.items()}
        context.log_metrics(named, step=step, unit=unit)

    def end_epoch(epoch: int, results: dict[str, float]) -> None:
        trainer.broadcast_buffers()
        if fixed_epochs is None:
            with checkpoints.saving_if_interrupted(), trainer.average.applied():
                results |= trainer.evaluate(tune, seed)
        with DeferredSignals() as signals:
            state.end_epoch({"epoch": epoch, **results})
            log(results, epoch, "epoch")
            if state.best_epoch == epoch:
                state.best_weights.clear()  # First, so that the host never holds two copies.
                with trainer.average.applied():
                    state.best_weights = distinct_weights(model)
            if after_epoch and epoch:
                after_epoch(state.history)
            if finished := _finished(state, options, fixed_epochs):
                # Only the best weights are needed now, which leaves the disk to the fitted model.
                trainer.release()
                restore_weights(model, state.best_weights)
            wanted = finished or signals.received or checkpoints.quick or checkpoints.overdue
            if trainer.group.broadcast(bool(wanted)) and not context.is_trial:
                checkpoints.save()
        figures = (f"{name.replace('_', ' ')} {value:.4f}" for name, value in results.items())
        context.note(f"  epoch {epoch}/{options.epochs}: {', '.join(figures)}")

    try:
        trainer.join(train, state.micro_batch_limit)
        if state.steps:
            context.note(f"Resuming epoch {state.epochs_done + 1} after step {state.steps:,}.")
        elif state.history:
            context.note(f"Resuming after epoch {state.epochs_done}.")
        elif judge_start and fixed_epochs is None:
            end_epoch(0, {})
        # A final fit has no tune split, so it lowers the rate on the first fit's plateaus.
        evaluated = context.rehearsal.get(f"history{suffix}", state.history)
        epochs = _EpochRunner(trainer, train, seed, state, checkpoints, evaluated)
        while not _finished(state, options, fixed_epochs):
            end_epoch(state.epochs_done + 1, {"train_loss": epochs.train_epoch(log)})
        if (stopwatch := context.networks.stopwatch) and stopwatch.trainings is not None:
            with stopwatch.stopped():
                timed = timing(trainer, tune=tune, save=checkpoints.save, stopwatch=stopwatch)
            stopwatch.trainings.append(timed)
    finally:
        trainer.release()
    if state.best_weights:
        restore_weights(model, state.best_weights)
    model.eval()
    context.record(**{f"history{suffix}": state.history, f"best_epoch{suffix}": state.best_epoch})


def _finished(state: TrainingState, options: TrainingOptions, fixed_epochs: int | None) -> bool:
    done = state.epochs_done
    if fixed_epochs is not None:
        return done >= fixed_epochs
    stops_early = done >= options.min_epochs and done - state.best_epoch >= options.patience
    return done >= options.epochs or stops_early


class _Checkpoints:
    """Saves in the main process, at intervals that grow with the time that a save takes."""

    def __init__(self, path: Path, trainer: Trainer, state: TrainingState) -> None:
        self._write = partial(save_checkpoint, path, trainer, state)
        self._path, self._group = path, trainer.group
        self._saved_at, self._seconds_to_save = time.monotonic(), 0.0

    @property
    def quick(self) -> bool:
        return self._seconds_to_save <= _SECONDS_OF_A_QUICK_SAVE

    @property
    def overdue(self) -> bool:
        stretch = max(1, self._seconds_to_save / _SECONDS_OF_A_QUICK_SAVE)
        waited = time.monotonic() - self._saved_at
        return self._group.is_main and waited >= stretch * _SECONDS_BETWEEN_CHECKPOINTS

    def save(self) -> Path:
        started = time.monotonic()
        if self._group.is_main:
            self._write()
        self._group.barrier()  # If another process ended first, torchrun would kill the save.
        self._saved_at = time.monotonic()
        self._seconds_to_save = self._saved_at - started
        return self._path

    @contextmanager
    def saving_if_interrupted(self) -> Iterator[None]:
        """Save at once on a signal, during work that is slow and changes no weights."""
        with DeferredSignals(interrupt=True):
            try:
                yield
            except KeyboardInterrupt:
                if self._group.is_main:  # The others may have stopped, so do not wait for them.
                    self._write()
                raise


class _Overflows:
    """Counts the examples of an epoch that fp16 leaves out, and raises if that lasts."""

    def __init__(self, trainer: Trainer, steps: int) -> None:
        self._trainer, self.examples = trainer, 0
        self._recent = deque([False] * min(steps, _RECENT_STEPS))

    def count(self, examples: int) -> None:
        self.examples += examples
        self._recent.popleft()
        self._recent.append(examples > 0)
        if 2 * sum(self._recent) > len(self._recent):
            raise self._trainer.divergence("the loss overflows in most batches")


@dataclass
class _EpochRunner:
    trainer: Trainer
    data: Batches
    seed: int
    state: TrainingState
    checkpoints: _Checkpoints
    evaluated: History

    def train_epoch(self, log: Callable[[Mapping[str, float], int, _Unit], None]) -> float:
        """Train one epoch, or the rest of an interrupted one, and return its mean loss."""
        state, trainer, group = self.state, self.trainer, self.trainer.group
        epoch, options = state.epochs_done + 1, trainer.options
        earlier = [results for results in self.evaluated if results["epoch"] < epoch]
        rng = np.random.default_rng([self.seed, epoch])
        batches = self._shuffled(rng)
        # Each step has its own seed, so a checkpoint need not store the RNG state.
        seeds = rng.integers(2**62, size=len(batches)).tolist()
        remaining = batches[state.steps :]
        load = partial(trainer.load, self.data)
        loss = torch.tensor(state.loss if group.is_main else 0.0, device=trainer.device)
        overflows = _Overflows(trainer, len(batches))
        trainer.model.train()
        bar = trainer.context.progress(f"  epoch {epoch}/{options.epochs}", self.data.size)
        with bar as advance, DeferredSignals() as signals:
            advance(self.data.size - sum(map(len, remaining)))
            for batch, micro_batches in zip(remaining, prefetched(load, remaining), strict=True):
                step = (epoch - 1) * len(batches) + state.steps
                lr = learning_rate(options, step, options.epochs * len(batches), earlier)
                seed = seeds[state.steps] + group.rank
                take_step = trainer.step if step else trainer.first_step
                batch_loss = take_step(self.data, batch, micro_batches, lr, seed)
                overflows.count(len(batch) if batch_loss is None else 0)
                if batch_loss is not None:
                    loss += batch_loss
                trainer.average.update(step)
                state.steps += 1
                advance(len(batch))
                stop, due, shrunk = group.all_reduce_sum(
                    [bool(signals.received), self.checkpoints.overdue, trainer.splitter.has_shrunk]
                )
                if shrunk:
                    trainer.splitter.agree()
                is_last = state.steps == len(batches)
                is_checked = is_last or state.steps % _STEPS_BETWEEN_LOSS_CHECKS == 0
                if is_checked and batch_loss is not None:
                    mean = group.all_reduce_sum([batch_loss.item()])[0] / len(batch)
                    log({"batch_loss": mean, "lr": lr}, step + 1, "step")
                if stop or due or is_checked:
                    state.loss = trainer.require_finite(group.all_reduce_sum([loss.item()])[0])
                if stop or due:
                    self.checkpoints.save()
                if stop:
                    break
        if state.steps < len(batches):
            raise KeyboardInterrupt  # Another process got the signal, or its handler did not raise.
        if overflows.examples:
            trainer.context.warn(
                f"Epoch {epoch} left out the batches that overflow in fp16, which hold "
                f"{overflows.examples:,} of its {self.data.size:,} examples."
            )
        return state.loss / (self.data.size - overflows.examples)

    def _shuffled(self, rng: np.random.Generator) -> list[list[int]]:
        splitter, lengths = self.trainer.splitter, self.data.lengths
        indices = rng.permutation(self.data.size).tolist()
        if lengths is None:
            return splitter.batches(indices)
        pools = batched(indices, self.trainer.options.batch_size * _BATCHES_SORTED_TOGETHER)
        by_length = [index for pool in pools for index in sorted(pool, key=lengths.__getitem__)]
        batches = splitter.batches(by_length)
        return [batches[at] for at in rng.permutation(len(batches))]
