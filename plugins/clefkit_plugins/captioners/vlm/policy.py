"""A vision-language model as it trains on rewards."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import GradientCheckpointingLayer

from clefkit.api import DecodingOptions
from clefkit.nn import Hypothesis, RewardLoss, sampling_log_probs
from clefkit_plugins.captioners.vlm.decoding import VlmGenerator
from clefkit_plugins.captioners.vlm.layers import image_encoders
from clefkit_plugins.captioners.vlm.loss import ReplyLoss


class VlmRewardLoss(ReplyLoss):
    """Takes the inputs of `generate`. `replies` are the gold captions' tokens, by position."""

    def __init__(
        self,
        generator: VlmGenerator,
        text: Callable[[Sequence[int]], str],
        replies: Sequence[Sequence[int]],
        mean_tokens: float,
        reward: RewardLoss,
    ) -> None:
        super().__init__(generator.model, mean_tokens)
        self.generator, self.text = generator, text
        self._replies, self._reward = replies, reward

    def train(self, mode: bool = True) -> Self:
        """Keep dropout off throughout, as gradient checkpointing repeats the forward pass later."""
        super().train(False)
        for module in self.modules():
            if isinstance(module, GradientCheckpointingLayer) and module.gradient_checkpointing:
                module.training = mode
        return self

    def forward(self, **prompts: Tensor) -> Tensor:
        positions = prompts.pop("positions")
        policy = VlmPolicy(self, prompts, [self._replies[at] for at in positions.tolist()])
        with ExitStack() as stack:
            for encoder in image_encoders(self.model):
                stack.enter_context(_encoding_once(encoder))
            return self._reward(policy, positions) / self._mean_tokens


@dataclass(frozen=True)
class VlmPolicy:
    loss: VlmRewardLoss
    prompts: Mapping[str, Tensor]
    gold: Sequence[Sequence[int]]

    def decode(
        self, options: DecodingOptions, seeds: Sequence[Sequence[int]] = ()
    ) -> list[list[Hypothesis]]:
        return self.loss.generator.decode(self.prompts, options, seeds)

    def text(self, tokens: Sequence[int]) -> str:
        return self.loss.text(tokens)

    def log_probs(self, captions: Sequence[Sequence[Sequence[int]]]) -> Tensor:
        # A pass for each sample, as only the model's family knows how to repeat its image inputs.
        generator, found = self.loss.generator, []
        for replies in captions:
            inputs = generator.format.with_replies(self.prompts, replies)
            logits = generator.format.with_one_end(self.loss.logits(**inputs))
            found.append(sampling_log_probs(logits, inputs["targets"], generator.vocabulary))
        return torch.cat(found)

    def cross_entropy(self) -> Tensor:
        inputs = self.loss.generator.format.with_replies(self.prompts, self.gold)
        return self.loss.cross_entropy(**inputs)


@contextmanager
def _encoding_once(encoder: nn.Module) -> Iterator[None]:
    """Have an image encoder reuse its output, with its gradient, when it sees the same pixels."""
    forward, with_gradient = encoder.forward, torch.is_grad_enabled()
    seen: list[tuple[Tensor, Any]] = []

    def once(*args: Any, **kwargs: Any) -> Any:
        tensors = (one for one in (*args, *kwargs.values()) if isinstance(one, Tensor))
        pixels = next((one for one in tensors if one.is_floating_point()), None)
        if pixels is None:
            return forward(*args, **kwargs)
        output = next((output for known, output in seen if torch.equal(known, pixels)), None)
        if output is None:
            with torch.set_grad_enabled(with_gradient):  # The first call may be the sampling's.
                output = forward(*args, **kwargs)
            seen.append((pixels, output))
        return copy.copy(output) if isinstance(output, Mapping) else output  # Models edit it.

    own = vars(encoder).get("forward")
    vars(encoder)["forward"] = once
    try:
        yield
    finally:
        del vars(encoder)["forward"]
        if own:
            vars(encoder)["forward"] = own
