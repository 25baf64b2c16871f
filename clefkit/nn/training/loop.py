"""The one training loop."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import nn

from clefkit.api import ClefkitError, Context, TrainingOptions
from clefkit.nn.training.checkpoint import TrainingState, load_checkpoint, save_checkpoint, snapshot
from clefkit.nn.training.signals import HeldSignals
from clefkit.nn.training.trainer import FEWEST, Batches, Trainer, cut

# A step may train several models in turn, and each must resume from its own checkpoint.
_CALLS: WeakKeyDictionary[Context, int] = WeakKeyDictionary()
_BATCHES_SORTED_TOGETHER = 32
_SECONDS_BETWEEN_CHECKPOINTS = 120
_STEPS_BETWEEN_CHECKS = 50
"""Reading the loss makes the CPU wait for the device."""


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

    The best has the lowest loss on `tune`; or, if that is a function, the highest value of it.
    With `judge_start`, the starting weights compete as epoch 0. `after_epoch` gets the history, and
    must keep what it changes in the model's buffers.

    An interrupted call goes on from its last checkpoint, to the same weights. A final fit on all
    labelled data ignores `tune`, and stops at the epoch that was best in the first fit.
    """
    trainer = Trainer(model, options, context)
    call = _CALLS[context] = _CALLS.get(context, 0) + 1
    suffix = f"_{call}" if call > 1 else ""
    settled: int | None = context.rehearsal.get(f"best_epoch{suffix}")
    checkpoint = trainer.group.broadcast(context.scratch / f"checkpoint-{call}.safetensors")
    state = load_checkpoint(checkpoint, model, trainer.optimizer)
    trainer.group.barrier()

    def save() -> None:
        if trainer.group.is_main:
            save_checkpoint(checkpoint, model, trainer.optimizer, state)

    def conclude(epoch: int, results: dict[str, float]) -> None:
        trainer.agree_on_buffers()
        results |= trainer.judge(tune, seed) if settled is None else {}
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
    elif judge_start and settled is None:
        conclude(0, {})
    epochs = _Epochs(trainer, train, options, seed, context, state, save)
    while not _finished(state, options, settled):
        conclude(state.epochs_done + 1, {"train_loss": epochs.learn()})
    trainer.release()
    if state.best_weights:
        model.load_state_dict(state.best_weights)
    model.eval()
    context.record(**{f"history{suffix}": state.history, f"best_epoch{suffix}": state.best_epoch})


def learning_rate(options: TrainingOptions, step: int, total_steps: int) -> float:
    if step < options.warmup_steps:
        return options.lr * (step + 1) / options.warmup_steps
    progress = (step - options.warmup_steps) / max(1, total_steps - options.warmup_steps - 1)
    return options.lr * (1 - (1 - options.lr_decay) * progress)


def _finished(state: TrainingState, options: TrainingOptions, settled: int | None) -> bool:
    done = state.epochs_done
    if settled is not None:
        return done >= settled
    stale = done >= options.min_epochs and done - state.best_epoch >= options.patience
    return done >= options.epochs or stale


@dataclass
class _Epochs:
    trainer: Trainer
    data: Batches
    options: TrainingOptions
    seed: int
    context: Context
    state: TrainingState
    save: Callable[[], None]

    def learn(self) -> float:
        """Run the rest of the next epoch, and return its mean loss."""
        state, trainer, group = self.state, self.trainer, self.trainer.group
        epoch, options = state.epochs_done + 1, self.options
        chance = np.random.default_rng([self.seed, epoch])
        batches = self._shuffled(chance)
        # With a seed for each step, a checkpoint needs no generator's state.
        seeds = chance.integers(2**62, size=len(batches)).tolist()
        todo = batches[state.steps :]
        loss = torch.tensor(state.loss if group.is_main else 0.0, device=trainer.device)
        saved = time.monotonic()
        trainer.model.train()
        bar = self.context.progress(f"  epoch {epoch}/{options.epochs}", self.data.size)
        with bar as advance, HeldSignals() as signals:
            advance(self.data.size - sum(map(len, todo)))
            for batch, parts in zip(todo, trainer.loaded(self.data, todo), strict=True):
                _reseed(seeds[state.steps] + group.rank, trainer.device)
                step = (epoch - 1) * len(batches) + state.steps
                rate = learning_rate(options, step, options.epochs * len(batches))
                loss += trainer.step(self.data, batch, parts, rate)
                state.steps += 1
                advance(len(batch))
                overdue = time.monotonic() - saved >= _SECONDS_BETWEEN_CHECKPOINTS
                stop, due = group.all_reduce_sum([bool(signals.received), overdue])
                if stop or due or state.steps % _STEPS_BETWEEN_CHECKS == 0:
                    state.loss = trainer.finite(group.all_reduce_sum([loss.item()])[0])
                if stop or due:
                    self.save()
                    group.barrier()  # torchrun kills the main process once another ends.
                    saved = time.monotonic()
                if stop:
                    break
        if state.steps < len(batches):
            raise KeyboardInterrupt  # The signal was another process's, or its handler returned.
        return trainer.finite(group.all_reduce_sum([loss.item()])[0]) / self.data.size

    def _shuffled(self, chance: np.random.Generator) -> list[list[int]]:
        size, lengths = self.options.batch_size, self.data.lengths
        fewest = FEWEST * self.trainer.group.world_size
        if self.data.size < fewest:
            raise ClefkitError(f"{self.data.size} examples are too few: training needs {fewest}.")
        positions = chance.permutation(self.data.size).tolist()
        if lengths is None:
            return cut(positions, size, fewest)
        pools = cut(positions, size * _BATCHES_SORTED_TOGETHER)
        alike = [at for pool in pools for at in sorted(pool, key=lengths.__getitem__)]
        batches = cut(alike, size, fewest)
        return [batches[at] for at in chance.permutation(len(batches))]


def _reseed(seed: int, device: torch.device) -> None:
    # On the CPU, `torch.manual_seed` would queue a call with a stack trace for each absent device.
    (torch.default_generator.manual_seed if device.type == "cpu" else torch.manual_seed)(seed)
