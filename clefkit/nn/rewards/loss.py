"""The policy gradient of `scst` and `grpo`, which differ only in their samples' baseline.

Each batch is sampled by the weights that it then updates, once. So PPO's probability ratio is
always 1, and there is nothing to clip.
"""

import copy
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional

from clefkit.api import DecodingOptions, Example, RewardOptions
from clefkit.distributed.group import current_group
from clefkit.nn.generation.search import Hypothesis
from clefkit.nn.generation.step import VocabularyInfo
from clefkit.nn.rewards.scorers import Scorers

_EPSILON = 1e-4  # As in TRL.
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


IGNORED = -100
"""A target that is padding, or part of a prompt."""


class Policy(Protocol):
    """A model on one batch of images, which it encodes only once.

    Dropout must be off in `decode` and `log_probs`, so that a sample is rescored by the same
    network that drew it.
    """

    def decode(
        self, options: DecodingOptions, seeds: Sequence[Sequence[int]] = ()
    ) -> list[list[Hypothesis]]:
        """Search, or draw a sample for each of `seeds[image]`."""

    def text(self, tokens: Sequence[int]) -> str:
        """Return the caption that these tokens spell."""

    def log_probs(self, captions: Sequence[Sequence[Sequence[int]]]) -> Tensor:
        """Return `sampling_log_probs` of every token of `captions[sample][image]`, in order."""

    def cross_entropy(self) -> Tensor:
        """Return the mean over the images of their gold captions' negative log-likelihood."""


def target_log_probs(logits: Tensor, targets: Tensor) -> Tensor:
    """Return each target's log-probability, captions x length, or 0 where it is `IGNORED`."""
    losses = functional.cross_entropy(
        logits.float().flatten(0, 1), targets.flatten(), ignore_index=IGNORED, reduction="none"
    )
    return -losses.view_as(targets)


def sampling_log_probs(logits: Tensor, targets: Tensor, vocabulary: VocabularyInfo) -> Tensor:
    """Return the log-probability of each target that is not `IGNORED`, under `sample`'s bans."""
    kept = targets != IGNORED
    is_word = vocabulary.is_word[targets.clamp(min=0)] & kept
    wordless = (is_word.cumsum(dim=1) - is_word.long() == 0)[kept]
    banned = vocabulary.banned.repeat(len(wordless), 1)
    banned[:, vocabulary.end] = wordless  # It may be among `banned` too, as a special token.
    scores = logits[kept].float().masked_fill(banned, -torch.inf)
    return -functional.cross_entropy(scores, targets[kept], reduction="none")


class _Group(NamedTuple):
    """One image's samples, and their advantages before any normalisation over the batch."""

    samples: list[list[int]]
    advantages: Tensor


class RewardLoss:
    """The loss of a batch under `scst` or `grpo`.

    Make it when the model has its starting weights, and is on the device. `held` are the weights
    that the KL term compares with their start: all but the image encoder's.
    """

    def __init__(
        self,
        options: RewardOptions,
        train_tokens: int,
        held: Iterable[nn.Parameter],
        scorers: Scorers,
        examples: Sequence[Example],
    ) -> None:
        self._options, self._scorers, self._examples = options, scorers, examples
        max_tokens = options.sample_tokens or train_tokens
        self._greedy = DecodingOptions(max_tokens=max_tokens)
        # Any truncation or penalty in the sampling would bias the gradient.
        self._sampling = DecodingOptions(max_tokens=max_tokens, top_p=1)
        has_kl = options.loss == "grpo" and options.kl_weight > 0
        self._start = StartingWeights(held) if has_kl else None
        self._is_previewing = False
        self._previewed: dict[int, _Group] = {}
        self._deviation = 0.0

    def __call__(self, policy: Policy, positions: Tensor) -> Tensor:
        """Return the mean loss of a caption. `positions` are the images' places in `examples`."""
        places = positions.tolist()
        if self._is_previewing:
            self._previewed.update(zip(places, self._draw(policy, places), strict=True))
            return torch.zeros((), device=positions.device)
        share = self._options.cross_entropy_share
        supervised = share * policy.cross_entropy() if share else 0.0
        return supervised + (1 - share) * self._policy_gradient(policy, places)

    @contextmanager
    def preview(self) -> Iterator[None]:
        """Only draw and score samples in this block, and keep them for the calls that follow it.

        This is the `preview` of GRPO's `Batches`, since a micro-batch's advantages depend on the
        rewards of the whole batch, in all processes.
        """
        self._previewed, self._is_previewing = {}, True
        try:
            yield
        finally:
            self._is_previewing = False
        moments = _moments(self._previewed.values())
        self._deviation = _deviation(*current_group().all_reduce_sum(moments))

    def _policy_gradient(self, policy: Policy, places: list[int]) -> Tensor:
        samples, advantage = self._samples_and_advantages(policy, places)
        if self._start:
            with torch.no_grad(), self._start.applied():
                at_start = policy.log_probs(samples)
        # Autocast would reuse the weights that it cast under no_grad, which carry no gradient.
        torch.clear_autocast_cache()
        log_probs = policy.log_probs(samples)
        lengths = torch.tensor([len(tokens) for row in samples for tokens in row])
        of_token = advantage.flatten().repeat_interleave(lengths).float().to(log_probs.device)
        losses = -of_token * log_probs
        if self._start:
            # Schulman's k2, whose gradient is that of the KL divergence. That of the usual k3
            # is bounded where the start finds a token most unlikely, so grammar could still decay.
            losses = losses + self._options.kl_weight * (log_probs - at_start).square() / 2
        return losses.sum() / len(lengths)

    def _samples_and_advantages(
        self, policy: Policy, places: list[int]
    ) -> tuple[list[list[list[int]]], Tensor]:
        """Return the samples' tokens and advantages, each indexed by sample and then by image."""
        if all(at in self._previewed for at in places):
            groups, deviation = [self._previewed[at] for at in places], self._deviation
        else:  # These images are the whole batch, or a pass that counts for nothing.
            groups = self._draw(policy, places)
            deviation = _deviation(*_moments(groups))
        samples = [list(row) for row in zip(*(group.samples for group in groups), strict=True)]
        advantages = torch.stack([group.advantages for group in groups], dim=1).nan_to_num(0)
        if self._options.loss == "scst":
            return samples, advantages
        # GDPO also subtracts the batch's mean, which is 0, as that of each group is.
        return samples, advantages / (deviation + _EPSILON)

    @torch.no_grad()
    def _draw(self, policy: Policy, places: list[int]) -> list[_Group]:
        options, weights = self._options, self._options.rewards()
        count = options.group_size if options.loss == "grpo" else 1
        drawn = policy.decode(self._sampling, torch.randint(2**62, (len(places), count)).tolist())
        samples = [[caption.tokens for caption in captions] for captions in drawn]
        scored = list(zip(*samples, strict=True))
        if options.loss == "scst":
            scored.append(tuple(best.tokens for best, *_ in policy.decode(self._greedy)))
        texts = [policy.text(tokens) for row in scored for tokens in row]
        examples = [self._examples[at] for at in places] * len(scored)
        rewards = self._scorers.score(weights, examples, texts, _DTYPES[options.reward_precision])
        rewards = rewards.view(len(weights), len(scored), len(places))
        if options.loss == "scst":
            advantages = self_critical(rewards)
        else:
            advantages = group_relative(rewards, rewards.new_tensor([*weights.values()]))
        return list(map(_Group, samples, advantages.T))


def group_relative(rewards: Tensor, weights: Tensor) -> Tensor:
    """Standardise each reward among an image's samples, and then take their weighted sum.

    That is GRPO (Shao et al., 2024) as GDPO decouples it (Liu et al., 2026). If the rewards were
    added first, the one that varies most would drown the others. `rewards` is rewards x samples x
    images, with NaN for a value that a metric left out. A sample that all left out gets NaN.
    """
    is_scored = ~rewards.isnan()
    centred = rewards - rewards.nanmean(dim=1, keepdim=True)
    squares, count = centred.square().nansum(dim=1, keepdim=True), is_scored.sum(1, keepdim=True)
    standardised = centred / ((squares / (count - 1)).sqrt() + _EPSILON)
    summed = (standardised * weights[:, None, None]).nansum(dim=0)
    return summed.where(is_scored.any(dim=0), torch.nan)


def _moments(groups: Iterable[_Group]) -> tuple[int, float]:
    """Return the number of advantages that are not NaN, and the sum of their squares."""
    values = [value for group in groups for value in group.advantages.tolist()]
    squares = [value**2 for value in values if not math.isnan(value)]
    return len(squares), sum(squares)


def _deviation(count: float, squares: float) -> float:
    """Return the standard deviation of values whose mean is 0, with Bessel's correction."""
    return math.sqrt(squares / max(count - 1, 1))


def self_critical(rewards: Tensor) -> Tensor:
    """Subtract the last caption's reward, which is the greedy one's (Rennie et al., 2017)."""
    return (rewards[0, :-1] - rewards[0, -1]).nan_to_num(0)


class StartingWeights:
    """The reference policy, as a copy of only the trained weights: under LoRA, the adapters.

    It is in no checkpoint, as a resumed fit loads the same start again.
    """

    def __init__(self, weights: Iterable[nn.Parameter]) -> None:
        self._weights = [weight for weight in weights if weight.requires_grad]
        # Copied together, so that a GRU's stay in the one block of memory that cuDNN wants.
        self._set_aside = copy.deepcopy([weight.detach() for weight in self._weights])

    @contextmanager
    def applied(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        for at, weight in enumerate(self._weights):
            weight.data, self._set_aside[at] = self._set_aside[at], weight.data
        torch.clear_autocast_cache()
