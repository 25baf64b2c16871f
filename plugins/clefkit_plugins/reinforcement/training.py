"""Runs the training loop on a reward, and says so if that gained nothing."""

from collections.abc import Callable, Mapping, Sequence

from torch import nn

from clefkit.api import Context
from clefkit.nn import Batches, train
from clefkit_plugins.reinforcement.options import RewardOptions

_METHODS = {"scst": "self-critical training", "grpo": "GRPO"}


def train_on_rewards(
    loss: nn.Module,
    batches: Batches,
    tune: Callable[[], Mapping[str, float]],
    options: RewardOptions,
    seed: int,
    context: Context,
) -> None:
    method = _METHODS[options.loss]
    context.note(f"  {method} on {options.reward}")
    histories: list[Sequence[Mapping[str, float]]] = [[]]
    train(
        loss,
        train=batches,
        tune=tune,
        options=options,
        seed=seed,
        context=context,
        judge_start=True,
        after_epoch=histories.append,
    )
    scores = [epoch["tune_score"] for epoch in histories[-1] if "tune_score" in epoch]
    if scores and scores[0] == max(scores):
        start = options.init if options.init and not options.sft_epochs else "its starting model"
        context.warn(
            f"No epoch of {method} beat {start} on tune, so that model is kept. Try another lr, "
            "or a cross_entropy_share."
        )
