"""The options of training on rewards. This module loads no torch."""

from typing import Any, Literal, Self

from pydantic import Field, PositiveFloat, model_validator

from clefkit.api import FinishedRun, OptimizerOptions
from clefkit_plugins.metrics.mix import parse_mix

_WITH_A_REWARD = (
    "reward",
    "reward_precision",
    "sample_tokens",
    "cross_entropy_share",
    "sft_epochs",
    "sft_lr",
)


def _added(default: Any, **limits: Any) -> Any:
    """Keep an option's default out of cache keys, so that older stored runs stay valid."""
    return Field(default=default, exclude_if=lambda value: value == default, **limits)


class RewardOptions(OptimizerOptions):
    init: FinishedRun | None = _added(None)
    """@RUN: start from that run's fitted model."""
    loss: Literal["cross-entropy", "scst", "grpo"] = _added("cross-entropy")
    """`scst` (self-critical) and `grpo` (group-relative) train a model to raise `reward`."""
    reward: str = _added("rouge1")
    """The SPEC of a metric. `loss=grpo` also takes a sum, as in rouge1+concept_f1:weight=0.5."""
    reward_precision: Literal["fp32", "bf16", "fp16"] = _added("fp32")
    """The format in which a reward's network scores the samples. Tune is scored in fp32."""
    sample_tokens: int | None = _added(None, ge=1)
    """With a reward, cut the samples at this many tokens, in place of `train_tokens`."""
    group_size: int = _added(8, ge=2)
    """With `loss=grpo`, how many captions are sampled for each image."""
    kl_weight: float = _added(0.1, ge=0)
    """With `loss=grpo`, the weight of the KL divergence from the starting model, for each token."""
    cross_entropy_share: float = _added(0.0, ge=0, lt=1)
    """With a reward, the share of the loss that is still cross-entropy."""
    sft_epochs: int = _added(0, ge=0)
    """With a reward, first train for up to this many epochs on cross-entropy alone."""
    sft_lr: PositiveFloat | Literal["auto"] = _added("auto")
    """The peak learning rate of `sft_epochs`; `auto` is the default of `lr`."""

    @model_validator(mode="after")
    def _check_rewards(self) -> Self:
        name = self.reward.partition(":")[0]
        if self.loss == "scst" and "+" in name and not name.endswith(".py"):
            raise ValueError("loss=scst takes one metric as reward: for a sum, use loss=grpo")
        try:
            self.rewards()
        except ValueError as error:
            raise ValueError(f"reward {error}") from None
        return self

    def idle_options(self) -> dict[str, str]:
        idle = super().idle_options()
        if not self.sft_epochs:
            idle["sft_lr"] = "matters only with sft_epochs=N"
        if self.loss != "grpo":
            idle |= dict.fromkeys(("group_size", "kl_weight"), "matters only with loss=grpo")
        if self.loss == "cross-entropy":
            idle |= dict.fromkeys(_WITH_A_REWARD, "matters only with loss=scst or grpo")
        return idle

    def rewards(self) -> dict[str, float]:
        """Return the SPEC of each reward, with its weight."""
        if self.loss == "grpo":
            return parse_mix(self.reward)
        # Release 0.1.0 took a whole SPEC, in which `+` and `weight=` have no other meaning.
        return {self.reward: 1.0} if self.loss == "scst" else {}

    def supervised(self) -> Self:
        """Return the options of the training on cross-entropy, which may have 0 epochs."""
        if self.loss == "cross-entropy":
            return self
        lr = type(self).model_fields["lr"].default if self.sft_lr == "auto" else self.sft_lr
        return self.model_copy(update={"epochs": self.sft_epochs, "lr": lr})
