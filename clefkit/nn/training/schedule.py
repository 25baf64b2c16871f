"""The learning rate of each step. It follows from the options and the epochs' results alone, so a
checkpoint needs no scheduler state."""

import math
from collections.abc import Mapping, Sequence

from clefkit.api import OptimizerOptions, TrainingOptions

History = Sequence[Mapping[str, float]]


def learning_rate(
    options: TrainingOptions, step: int, total_steps: int, history: History = ()
) -> float:
    """`history` has the results of the epochs before this step's."""
    if step < options.warmup_steps:
        return options.lr * (step + 1) / options.warmup_steps
    progress = (step - options.warmup_steps) / max(1, total_steps - options.warmup_steps - 1)
    if isinstance(options, OptimizerOptions):
        if options.schedule == "plateau":
            factor = options.plateau_factor ** _plateaus(history, options.plateau_patience)
            return options.lr * max(factor, options.lr_decay)
        if options.schedule == "cosine":
            progress = (1 - math.cos(math.pi * progress)) / 2
    return options.lr * (1 - (1 - options.lr_decay) * progress)


def epoch_score(epoch: Mapping[str, float]) -> float:
    """Higher is better. Of epochs that were not evaluated, the later one is better."""
    return -epoch["tune_loss"] if "tune_loss" in epoch else epoch.get("tune_score", epoch["epoch"])


def _plateaus(history: History, patience: int) -> int:
    """Count the stretches of `patience` epochs that brought no better result."""
    best, waited, count = -math.inf, 0, 0
    for score in map(epoch_score, history):
        best, waited = (score, 0) if score > best else (best, waited + 1)
        if waited == patience:
            waited, count = 0, count + 1
    return count
