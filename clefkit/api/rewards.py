"""The options of training a model that writes captions: cross-entropy, and then rewards."""

from typing import Literal, Self

from pydantic import Field, PositiveFloat, model_validator

from clefkit.api.citations import Citation, cite
from clefkit.api.idle import in_effect
from clefkit.api.mixes import parse_mix
from clefkit.api.objective import ObjectiveOptions
from clefkit.api.plugin import inherited_options
from clefkit.api.runs import FinishedRun
from clefkit.api.training import TrainingOptions

_WITH_A_REWARD = (
    "reward",
    "reward_precision",
    "sample_tokens",
    "cross_entropy_share",
    "sft_epochs",
    "sft_lr",
)


class RewardOptions(ObjectiveOptions, TrainingOptions):
    """The options of `clefkit.nn.CaptionTrainer`. Inherit them beside a plugin kind.

    `grpo` standardises each reward among an image's samples, takes their weighted sum, and
    standardises that over the whole batch, whatever `accumulate` and the number of processes. So
    `kl_weight` means the same with any number of rewards. These are the advantages of GDPO, and of
    TRL's `multi_objective_aggregation="normalize_then_sum"`. `scst` draws one sample, and subtracts
    the greedy caption's reward. Samples come from the whole distribution, without dropout.

    The curve `tune_score` has the score that picks the best epoch, and with several metrics
    `tune_score_NAME` has each one. After `sft_epochs`, the curves' names end in `_2`.
    """

    train_tokens: int = Field(default=80, ge=1, le=100_000)
    """Cut captions to this many tokens in training."""
    stop_on: str = "loss"
    """What picks the best epoch: `loss`, or `objective`, a metric or a sum, on greedy captions.
    With a reward, `loss` means the reward. Among `sft_epochs`, the lowest loss always wins."""
    init: FinishedRun | None = None
    """@RUN: start from that run's fitted model."""
    loss: Literal["cross-entropy", "scst", "grpo"] = "cross-entropy"
    """`scst` (self-critical) and `grpo` (group-relative) train a model to raise `reward`."""
    reward: str = "rouge1"
    """A metric. `loss=grpo` also takes `objective`, or a sum such as rouge1+support:weight=0.5."""
    reward_precision: Literal["fp32", "bf16", "fp16"] = "fp32"
    """The format in which a reward's network scores the samples. Tune is scored in fp32."""
    sample_tokens: int | None = Field(default=None, ge=1, le=100_000)
    """With a reward, cut the samples at this many tokens, in place of `train_tokens`."""
    group_size: int = Field(default=8, ge=2, le=1_000)
    """With `loss=grpo`, how many captions are sampled for each image."""
    kl_weight: float = Field(default=0.1, ge=0)
    """With `loss=grpo`, the weight of the KL divergence from the starting model, for each token."""
    cross_entropy_share: float = Field(default=0.0, ge=0, lt=1)
    """With a reward, the share of the loss that is still cross-entropy."""
    sft_epochs: int = Field(default=0, ge=0, le=1_000_000)
    """With a reward, first train for up to this many epochs on cross-entropy alone."""
    sft_lr: PositiveFloat | Literal["auto"] = "auto"
    """The peak learning rate of `sft_epochs`; `auto` is the default of `lr`."""

    @model_validator(mode="after")
    def _check_rewards(self) -> Self:
        for key, text in self.metric_sums().items():
            try:
                parse_mix(text)
            except ValueError as error:
                raise ValueError(f"{key} {error}") from None
        if self.loss == "scst" and len(self.rewards()) > 1:
            raise ValueError("loss=scst takes one metric as reward: for a sum, use loss=grpo")
        return self

    def idle_options(self) -> dict[str, str]:
        idle = super().idle_options()
        if not self.sft_epochs:
            idle["sft_lr"] = "matters only with sft_epochs=N"
        if self.loss != "grpo":
            idle |= dict.fromkeys(("group_size", "kl_weight"), "matters only with loss=grpo")
        if not self.rewards():
            idle |= dict.fromkeys(_WITH_A_REWARD, "matters only with loss=scst or grpo")
        return idle

    def citations(self) -> list[Citation]:
        loss = in_effect(self, "loss")
        keys = {"scst": ["rennie2017scst"], "grpo": ["shao2024grpo"]}.get(loss, [])
        if loss == "grpo" and len(self.rewards()) > 1:
            keys.append("liu2026gdpo")
        return super().citations() + cite(*keys)

    def metric_sums(self) -> dict[str, str]:
        stop_on = inherited_options(self).stop_on
        sums = {} if stop_on == "loss" else {"stop_on": stop_on}
        return sums | ({"reward": self.reward} if self.loss in ("scst", "grpo") else {})

    def rewards(self) -> dict[str, float]:
        """Return the SPEC of each reward, with its weight."""
        return parse_mix(self.reward) if "reward" in self.metric_sums() else {}

    def training_metrics(self) -> list[str]:
        """Return the SPECs of `stop_on` and the rewards, for `metrics`."""
        specs = (spec for text in self.metric_sums().values() for spec in parse_mix(text))
        return list(dict.fromkeys(specs))

    def check_trained_start(self) -> None:
        """Raise `ValueError`, as a validator does, if rewards would refine an untrained model."""
        if self.rewards() and self.init is None and not self.sft_epochs:
            raise ValueError(
                f"loss={self.loss} refines a trained model: name its run with init=@RUN, or train "
                "it first with sft_epochs=N"
            )

    def supervised(self) -> Self:
        """Return the options of the training on cross-entropy, which may have 0 epochs."""
        if not self.rewards():
            return self
        lr = type(self).model_fields["lr"].default if self.sft_lr == "auto" else self.sft_lr
        # Rewards refine the model that fits the captions best, whatever its greedy captions score.
        return self.model_copy(update={"epochs": self.sft_epochs, "lr": lr, "stop_on": "loss"})
