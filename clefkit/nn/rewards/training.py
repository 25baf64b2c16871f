"""Trains any model that writes captions: on cross-entropy, and then on rewards."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Literal

from torch import nn

from clefkit.api import (
    ClefkitError,
    Context,
    DecodingOptions,
    RewardOptions,
    TrainingData,
    parse_mix,
)
from clefkit.distributed.group import map_over_processes
from clefkit.nn.rewards.loss import RewardLoss
from clefkit.nn.rewards.scorers import Scorers
from clefkit.nn.training.batches import Batches
from clefkit.nn.training.loop import train

_METHODS = {"scst": "self-critical training", "grpo": "GRPO"}


class CaptionTrainer(ABC):
    """Runs the training that `RewardOptions` ask for. A subclass supplies the model's side.

    `data` holds the examples that have a caption, in the order of the batches.
    """

    def __init__(
        self, options: RewardOptions, seed: int, data: TrainingData, context: Context
    ) -> None:
        self.options, self.seed, self.data, self.context = options, seed, data, context

    @staticmethod
    def captioned(
        data: TrainingData, context: Context, target: Callable[[str], str] = str.strip
    ) -> TrainingData:
        """Return the data without the examples whose `target(caption)` is empty."""
        splits = {}
        for split, examples in {"train": data.train, "tune": data.tune}.items():
            splits[split] = [example for example in examples if target(example.caption)]
            if not splits[split]:
                raise ClefkitError(f"No image of the {split} split has a caption to learn from.")
            if empty := len(examples) - len(splits[split]):
                context.note(f"Leaving out the {split} images that have no caption: {empty:,}.")
        return replace(data, train=splits["train"], tune=splits["tune"])

    @abstractmethod
    def loss(self, reward: RewardLoss | None) -> nn.Module:
        """Return the module to train: on cross-entropy, or on `reward(policy, positions)`."""

    @abstractmethod
    def batches(self, split: Literal["train", "tune"], *, for_rewards: bool = False) -> Batches:
        """Return a split's batches, as the module from `loss` takes them."""

    @abstractmethod
    def tune_captions(self, positions: Sequence[int], options: DecodingOptions) -> list[str]:
        """Caption these images of `data.tune`. Each process gets a share, and works alone."""

    @abstractmethod
    def held_weights(self) -> Iterable[nn.Parameter]:
        """Return the weights that GRPO's KL term holds near their start, on the device."""

    def reward_options(self) -> RewardOptions:
        """Return the options of the training on rewards."""
        return self.options

    def after_epoch(self, history: Sequence[Mapping[str, float]]) -> None:  # noqa: B027
        """Inspect the model after each epoch. The default does nothing."""

    def run(self) -> None:
        """Train, and leave the model at its best epoch."""
        if (supervised := self.options.supervised()).epochs:
            train(
                self.loss(None),
                train=self.batches("train"),
                tune=self.batches("tune") if supervised.stop_on == "loss" else self._tune_scores,
                options=supervised,
                seed=self.seed,
                context=self.context,
                after_epoch=self.after_epoch,
            )
        if self.options.rewards():
            self._train_on_rewards()

    @cached_property
    def _scorers(self) -> Scorers:
        return Scorers(self.options.training_metrics(), self.data, self.context)

    def _tune_scores(self) -> dict[str, float]:
        options, tune = self.options, self.data.tune
        # The user's decoding options are not in the fit's cache key, so must not affect the fit.
        greedy = DecodingOptions(max_tokens=options.train_tokens)
        # A metric may take statistics from all the captions of a call, so only decoding is shared.
        captions = map_over_processes(lambda at: self.tune_captions(at, greedy), range(len(tune)))
        stop_on = options.rewards() if options.stop_on == "loss" else parse_mix(options.stop_on)
        return self._scorers.on_tune(stop_on, tune, captions)

    def _train_on_rewards(self) -> None:
        options, scores = self.reward_options(), list[float]()
        method, held = _METHODS[options.loss], self.held_weights()
        reward = RewardLoss(options, options.train_tokens, held, self._scorers, self.data.train)

        def after_epoch(history: Sequence[Mapping[str, float]]) -> None:
            scores[:] = [epoch["tune_score"] for epoch in history if "tune_score" in epoch]
            self.after_epoch(history)

        batches = self.batches("train", for_rewards=True)
        self.context.note(f"  {method} on {options.reward}")
        train(
            self.loss(reward),
            train=replace(batches, preview=reward.preview) if options.loss == "grpo" else batches,
            tune=self._tune_scores,
            options=options,
            seed=self.seed,
            context=self.context,
            judge_start=True,
            after_epoch=after_epoch,
        )
        if scores and scores[0] == max(scores):
            is_init = options.init and not options.sft_epochs
            self.context.warn(
                f"No epoch of {method} beat {options.init if is_init else 'its starting model'} on "
                "tune, so that model is kept. Try another lr, or a cross_entropy_share."
            )
