"""Times a few full steps of a training, for the estimate of a build."""

import math
from collections.abc import Callable
from itertools import count
from pathlib import Path

from clefkit.api import TrainingOptions
from clefkit.api.stopwatch import Stopwatch, TimedTraining
from clefkit.nn.images import prefetched
from clefkit.nn.training.batches import Batches
from clefkit.nn.training.schedule import learning_rate
from clefkit.nn.training.trainer import MicroBatch, Trainer, Tune

_FEWEST_STEPS, _FEWEST_SECONDS = 3, 0.2
_ENOUGH_SECONDS = 5
_ENDLESS = 2**31
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


def time_training(
    trainer: Trainer,
    *,
    data: Batches,
    tune: Tune,
    options: TrainingOptions,
    judges_start: bool,
    save: Callable[[], Path],
    stopwatch: Stopwatch,
) -> TimedTraining:
    """Time the parts of an epoch. `options` are the build's, and `save` writes a checkpoint."""
    step_seconds = _seconds_per_step(trainer, data, options, stopwatch)
    start = stopwatch.now()
    trainer.evaluate(tune, 0)
    evaluated = stopwatch.now()
    checkpoint = save()
    return TimedTraining(
        train_seconds=step_seconds * data.size / options.batch_size,
        tune_seconds=evaluated - start,
        checkpoint_seconds=stopwatch.now() - evaluated,
        checkpoint_bytes=checkpoint.stat().st_size,
        epochs=options.epochs,
        fewest_epochs=min(options.epochs, max(options.min_epochs, options.patience + 1)),
        judges_start=judges_start,
    )


def _seconds_per_step(
    trainer: Trainer, data: Batches, options: TrainingOptions, stopwatch: Stopwatch
) -> float:
    order, size = data.shortest_first(), options.batch_size

    def load(step: int) -> tuple[list[int], list[MicroBatch]]:
        # However few the steps, their batches are spread evenly from short examples to long ones.
        first = int((0.5 + (step - 1) * _GOLDEN_RATIO) % 1 * max(len(order) - size, 0))
        batch = [order[(first + at) % len(order)] for at in range(size)]
        return batch, trainer.load(data, batch)

    trainer.model.train()
    steps, start = 0, None
    for step, (batch, loaded) in enumerate(prefetched(load, count())):
        loss = trainer.step(data, batch, loaded, learning_rate(options, step, _ENDLESS), step)
        if loss is not None:
            loss.item()  # Reading it waits for the device.
        if start is None:  # The first step makes the optimiser's state, and picks the kernels.
            start = stopwatch.now()
            continue
        steps, seconds = steps + 1, stopwatch.now() - start
        if seconds >= (_FEWEST_SECONDS if steps >= _FEWEST_STEPS else _ENOUGH_SECONDS):
            break
    return seconds / steps
