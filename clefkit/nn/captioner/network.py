"""A `TorchCaptioner`'s network, as the training loop and the search call it."""

from functools import partial
from pathlib import Path

from torch import Tensor
from torch.nn import functional

from clefkit.api import ClefkitError
from clefkit.nn.captioner.options import TorchCaptionerOptions
from clefkit.nn.generation.step import Step, uncached_step
from clefkit.nn.generation.word_vocabulary import WordVocabulary
from clefkit.nn.user_network import UserNetwork

PADDING = -100


class CaptionerModel(UserNetwork):
    """The author's network between 8-bit pixels and the loss."""

    mean_length: float
    """Of the training captions, in tokens. Set for training only."""

    def __init__(
        self, captioner: TorchCaptionerOptions, vocabulary: WordVocabulary, fitted: Path | None
    ) -> None:
        make = partial(captioner.make_network, tuple(vocabulary.tokens))
        super().__init__(captioner, make, fitted)
        self.captioner = captioner
        self.vocabulary = vocabulary

    @property
    def splits_off_encoder(self) -> bool:
        return hasattr(self.network, "encode") and hasattr(self.network, "decode")

    def fault(self, problem: str) -> ClefkitError:
        return ClefkitError(f"The network of '{self.captioner.name}' {problem}")

    def logits(self, pixels: Tensor, tokens: Tensor) -> Tensor:
        return self._checked(self.network(self.normalised(pixels), tokens), tokens, "forward")

    def forward(self, pixels: Tensor, targets: Tensor) -> Tensor:
        """Return the cross-entropy per token, with teacher forcing."""
        tokens = functional.pad(targets[:, :-1], (1, 0), value=self.vocabulary.start)
        logits = self.logits(pixels, tokens.masked_fill(tokens == PADDING, self.vocabulary.end))
        total = functional.cross_entropy(
            logits.float().flatten(0, 1), targets.flatten(), ignore_index=PADDING, reduction="sum"
        )
        # Batches are grouped by length, so a batch's own token count would overweight short ones.
        return total / (len(targets) * self.mean_length)

    def stepper(self, pixels: Tensor) -> Step:
        """Return a `Step` for these images, by the fastest way that the network offers."""
        inputs = self.normalised(pixels)
        if hasattr(self.network, "stepper"):
            step: Step = self.network.stepper(inputs)
            return step
        method, decode = "forward", self.network
        if self.splits_off_encoder:
            method, decode, inputs = "decode", self.network.decode, self.network.encode(inputs)
            if not isinstance(inputs, Tensor) or inputs.shape[:1] != pixels.shape[:1]:
                raise self.fault(
                    "must return from `encode` one tensor whose first axis is the images, and for "
                    f"{len(pixels)} images returns {_describe(inputs)}."
                )

        def next_logits(images: Tensor, tokens: Tensor) -> Tensor:
            return self._checked(decode(inputs[images], tokens), tokens, method)[:, -1]

        return uncached_step(next_logits)

    def _checked(self, logits: object, tokens: Tensor, method: str) -> Tensor:
        expected = (*tokens.shape, len(self.vocabulary))
        if not isinstance(logits, Tensor) or logits.shape != expected:
            raise self.fault(
                f"must return from `{method}` one tensor of logits, captions x length x "
                f"len(vocabulary), here {expected}, and returns {_describe(logits)}."
            )
        return logits


def _describe(value: object) -> str:
    return str(tuple(value.shape)) if isinstance(value, Tensor) else f"a {type(value).__name__}"
