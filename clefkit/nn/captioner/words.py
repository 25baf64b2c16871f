"""The `Decoder` made of an author's module and a word vocabulary, and the checks of that module.

The checks run on two random images, and find the faults that the loss would not show.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Self, TypeAlias

import torch
from torch import Tensor, nn

from clefkit.api import ClefkitError, Context, UsageError, brief_cause
from clefkit.nn.captioner.model import Decoder
from clefkit.nn.generation.step import Step, VocabularyInfo, uncached_step
from clefkit.nn.generation.word_vocabulary import WordVocabulary
from clefkit.nn.training.checkpoint import distinct_weights, restore_weights
from clefkit.nn.user_network import UserNetwork, check_gradients, network_of, read_description

if TYPE_CHECKING:
    from clefkit.nn.captioner.plugin import TorchCaptioner

Make: TypeAlias = Callable[[Sequence[str], bool], nn.Module]

_SHORT_LENGTH = 6
# Limits on a change in log-probability. A GPU picks its kernels by shape, so other shapes round
# differently.
_SAME_SHAPES, _OTHER_SHAPES = 1e-3, 5e-2


class WordDecoder(UserNetwork, Decoder):
    """The module that `make(vocabulary, pretrained)` returns.

    It reads a backbone's features of this `shape`, or with no shape, the pixels.
    """

    def __init__(
        self,
        options: "TorchCaptioner",
        make: Make,
        vocabulary: WordVocabulary,
        fitted: Path | None,
        shape: Sequence[int] | None,
    ) -> None:
        super().__init__(options, partial(make, tuple(vocabulary.tokens)), fitted)
        self.options, self.vocabulary = options, vocabulary
        self._make, self._fitted, self._shape = make, fitted, shape
        _check_output(self)

    @classmethod
    def new(
        cls,
        options: "TorchCaptioner",
        make: Make,
        captions: Sequence[str],
        shape: Sequence[int] | None = None,
    ) -> Self:
        vocabulary = WordVocabulary().extended(captions, options.min_count, options.max_vocabulary)
        if not vocabulary.info().is_word.any():
            raise ClefkitError(
                f"No word occurs {options.min_count} times in the training captions. "
                "Lower min_count."
            )
        return cls(options, make, vocabulary, None, shape)

    @classmethod
    def load(
        cls, options: "TorchCaptioner", make: Make, folder: Path, shape: Sequence[int] | None = None
    ) -> Self:
        vocabulary = WordVocabulary(read_description(folder)["vocabulary"])
        decoder = cls(options, make, vocabulary, folder, shape)
        decoder.load_weights(folder)
        return decoder

    def save(self, folder: Path, **description: object) -> None:
        super().save(folder, vocabulary=self.vocabulary.tokens, **description)

    def adapted_to(self, captions: Sequence[str]) -> Self:
        """Add the new words. Each starts as the unknown word, but with the lowest bias."""
        options = self.options
        vocabulary = self.vocabulary.extended(captions, options.min_count, options.max_vocabulary)
        if not (added := len(vocabulary) - len(self.vocabulary)):
            return self
        grown = type(self)(self.options, self._make, vocabulary, self._fitted, self._shape)
        weights, wanted = distinct_weights(self.network), distinct_weights(grown.network)
        for name, tensor in weights.items():
            for axis, size in enumerate(tensor.shape):
                if name in wanted and wanted[name].shape[axis] == size + added:
                    row = tensor.argmin() if tensor.dim() == 1 else WordVocabulary.unknown
                    rows = torch.tensor([*range(size), *[int(row)] * added])
                    weights[name] = weights[name].index_select(axis, rows)
        if _shapes(weights) != _shapes(wanted):
            raise UsageError(
                f"init={self.options.init} lacks {added:,} of the words, and the network of "
                f"'{self.options.name}' cannot grow by a row for each. Raise min_count."
            )
        restore_weights(grown.network, weights)
        return grown

    def forward(self, features: Tensor, tokens: Tensor) -> Tensor:
        return self._checked(self.network(self._inputs(features), tokens), tokens, "forward")

    def stepper(self, features: Tensor) -> Step:
        """Return a `Step` for these images, by the fastest way that the network offers."""
        inputs = self._inputs(features)
        if hasattr(self.network, "stepper"):
            step: Step = self.network.stepper(inputs)
            return step
        method, decode = "forward", self.network
        if self.splits_off_encoder:
            method, decode, inputs = "decode", self.network.decode, self.network.encode(inputs)
            if not isinstance(inputs, Tensor) or inputs.shape[:1] != features.shape[:1]:
                raise self.fault(
                    "must return from `encode` one tensor whose first axis is the images, and for "
                    f"{len(features)} images returns {_describe(inputs)}."
                )

        def next_logits(images: Tensor, tokens: Tensor) -> Tensor:
            return self._checked(decode(inputs[images], tokens), tokens, method)[:, -1]

        return uncached_step(next_logits)

    def encode(self, text: str) -> list[int]:
        return self.vocabulary.encode(text)

    def decode(self, tokens: Sequence[int]) -> str:
        return self.vocabulary.decode(tokens)

    def vocabulary_info(self) -> VocabularyInfo:
        return self.vocabulary.info()

    def embeddings(self) -> Tensor:
        """Return the first matrix with a row for each word, preferring an embedding layer's."""
        layers = [layer for layer in self.network.modules() if isinstance(layer, nn.Embedding)]
        matrices: list[Tensor] = [*(layer.weight for layer in layers), *self.network.parameters()]
        for matrix in matrices:
            if matrix.dim() == 2 and len(matrix) == len(self.vocabulary):
                return matrix
        raise self.fault(
            "has no word vectors, which guidance by concepts needs. Give it an "
            "nn.Embedding(len(vocabulary), ...), or leave out concepts."
        )

    def check_before_training(self, context: Context) -> None:
        _check_decodable(self)
        _check_trainable(self)
        if self._shape is None:
            self.record_statistics(context)
        offered = {name for name in ("encode", "decode", "stepper") if hasattr(self.network, name)}
        if offered == {"encode"}:
            context.warn(
                f"The network of '{self.options.name}' has `encode` but no "
                "`decode(features, tokens)`, so decoding encodes each image again for every token."
            )

    def check_after_first_epoch(self) -> None:
        _check_decodable(self)  # Weights that start at zero hide a fault until they have trained.

    def check_after_training(self, context: Context) -> None:
        _warn_if_images_are_ignored(self, context)

    @property
    def splits_off_encoder(self) -> bool:
        return hasattr(self.network, "encode") and hasattr(self.network, "decode")

    def fault(self, problem: str) -> ClefkitError:
        return ClefkitError(f"{network_of(self.options)} {problem}")

    def trial_inputs(self) -> Tensor:
        """Return the pixels or features of two random images, always the same ones."""
        if self._shape is None:
            return self.trial_pixels()
        rng = torch.Generator().manual_seed(0)
        return torch.randn(2, *self._shape, generator=rng).to(self.mean.device)

    def _inputs(self, features: Tensor) -> Tensor:
        return self.normalised(features) if self._shape is None else features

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


def _shapes(weights: dict[str, Tensor]) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in weights.items()}


@torch.no_grad()
def _check_output(model: WordDecoder) -> None:
    """Try the longest caption. That also sizes any lazy layers."""
    images, tokens = _trial(model.eval())
    with _explaining_failure(model, "in `forward`", images, tokens):
        logits = model(images, tokens)
    if (logits >= 0).all() and (logits.sum(dim=2) - 1).abs().max() < 1e-3:
        raise model.fault("must return logits, and returns probabilities. Remove its last softmax.")


@torch.no_grad()
def _check_decodable(model: WordDecoder) -> None:
    """Refuse a network that would give the search other logits than it gives the loss."""
    images, tokens = _trial(model.eval(), _SHORT_LENGTH)
    with _explaining_failure(model, "in `forward`", images, tokens):
        logits = model(images, tokens)
    if _differ(logits, model(images, tokens)):
        raise model.fault(
            "gives other logits each time, even in evaluation mode. Let its dropout and other "
            "randomness depend on `self.training`."
        )
    for row in range(2):
        if _differ(logits[row], model(images[[row, row]], tokens[[row, row]])[row]):
            raise model.fault(
                "mixes up the captions of a batch. Its first axis is the captions: give recurrent "
                "and attention layers batch_first=True."
            )
    half = tokens.shape[1] // 2
    other_ending = torch.cat([tokens[:, :half], tokens[:, half:].flip(0)], dim=1)
    if _differ(logits[:, :half], model(images, other_ending)[:, :half]):
        raise model.fault(
            "sees the tokens that it must predict, so it would learn to copy them. Give its "
            "self-attention a causal mask, and use no bidirectional layer."
        )
    _check_steps(model, images, tokens, logits)


def _check_trainable(model: WordDecoder) -> None:
    if not any(weight.requires_grad for weight in model.parameters()):
        raise model.fault("has no trainable weight. Leave a layer unfrozen.")
    images, tokens = _trial(model, _SHORT_LENGTH)
    check_gradients(model.options.name, model, lambda: model(images, tokens))


@torch.no_grad()
def _warn_if_images_are_ignored(model: WordDecoder, context: Context) -> None:
    images, tokens = _trial(model.eval(), _SHORT_LENGTH)
    if torch.equal(model(images, tokens), model(255 - images // 4, tokens)):
        context.warn(
            f"The network of '{model.options.name}' gives the same logits for different images, "
            "so its captions will not depend on them. Check that `forward` uses the images."
        )


def _check_steps(model: WordDecoder, images: Tensor, tokens: Tensor, logits: Tensor) -> None:
    """Compare decoding token by token with `logits`. The rows swap at each step, as beams do."""
    swap = torch.tensor([1, 0], device=tokens.device)
    with _explaining_failure(model, "token by token", images, tokens):
        step = model.stepper(images)
        for at in range(tokens.shape[1]):
            tokens, logits = tokens[swap], logits[swap]
            found, expected = step(swap, tokens[:, at].contiguous()), logits[:, at]
            if not isinstance(found, Tensor):
                raise model.fault(f"must return logits in each step, not {_describe(found)}.")
            if found.shape != expected.shape or _differ(found, expected, _OTHER_SHAPES):
                remedy = "A position's logits must not depend on the number of tokens."
                if hasattr(model.network, "stepper"):
                    remedy = "Its `stepper` must give one position's, and follow `parents`."
                elif model.splits_off_encoder:
                    remedy = "`decode(encode(images), tokens)` must equal `forward`."
                raise model.fault(f"gives other logits token by token than at once. {remedy}")


def _trial(model: WordDecoder, limit: int | None = None) -> tuple[Tensor, Tensor]:
    """Return two images, and two captions that share only the start token."""
    options, vocabulary = model.options, model.vocabulary
    longest = max(options.train_tokens + 1, options.max_tokens)
    offsets = torch.arange(2)[:, None] + torch.arange(longest)[:limit]
    tokens = vocabulary.unknown + offsets % (len(vocabulary) - vocabulary.unknown)
    tokens[:, 0] = vocabulary.start
    return model.trial_inputs(), tokens.to(model.mean.device)


def _differ(first: Tensor, second: Tensor, limit: float = _SAME_SHAPES) -> bool:
    first, second = (logits.float().log_softmax(dim=-1) for logits in (first, second))
    return not torch.allclose(first, second, atol=limit, equal_nan=True)


@contextmanager
def _explaining_failure(
    model: WordDecoder, where: str, images: Tensor, tokens: Tensor
) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, AssertionError, ValueError, IndexError, TypeError) as error:
        options = model.options
        raise model.fault(
            f"fails {where}, on images of shape {tuple(images.shape)} and tokens of shape "
            f"{tuple(tokens.shape)}: {brief_cause(error)}. Check its layers against image_size="
            f"{options.image_size}, train_tokens={options.train_tokens} (plus the start token) "
            f"and max_tokens={options.max_tokens}."
        ) from error
