"""Trials on two random images, which find the faults of a network that its loss would not show."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from clefkit.api import Context, brief_cause
from clefkit.nn.captioner.network import CaptionerModel
from clefkit.nn.gradient_check import check_gradients

_SHORT_LENGTH = 6
# Limits on a change in log-probability. A GPU picks its kernels by shape, so other shapes round
# differently.
_SAME_SHAPES, _OTHER_SHAPES = 1e-3, 5e-2


@torch.no_grad()
def check_output(model: CaptionerModel) -> None:
    """Try the longest caption. That also sizes any lazy layers."""
    pixels, tokens = _inputs(model.eval())
    with _explaining_failure(model, "in `forward`", pixels, tokens):
        logits = model.logits(pixels, tokens)
    if (logits >= 0).all() and (logits.sum(dim=2) - 1).abs().max() < 1e-3:
        raise model.fault("must return logits, and returns probabilities. Remove its last softmax.")


@torch.no_grad()
def check_decodable(model: CaptionerModel) -> None:
    """Refuse a network that would give the search other logits than it gives the loss."""
    pixels, tokens = _inputs(model.eval(), _SHORT_LENGTH)
    with _explaining_failure(model, "in `forward`", pixels, tokens):
        logits = model.logits(pixels, tokens)
    if _differ(logits, model.logits(pixels, tokens)):
        raise model.fault(
            "gives other logits each time, even in evaluation mode. Let its dropout and other "
            "randomness depend on `self.training`."
        )
    for row in range(2):
        if _differ(logits[row], model.logits(pixels[[row, row]], tokens[[row, row]])[row]):
            raise model.fault(
                "mixes up the captions of a batch. Its first axis is the captions: give recurrent "
                "and attention layers batch_first=True."
            )
    half = tokens.shape[1] // 2
    other_ending = torch.cat([tokens[:, :half], tokens[:, half:].flip(0)], dim=1)
    if _differ(logits[:, :half], model.logits(pixels, other_ending)[:, :half]):
        raise model.fault(
            "sees the tokens that it must predict, so it would learn to copy them. Give its "
            "self-attention a causal mask, and use no bidirectional layer."
        )
    _check_steps(model, pixels, tokens, logits)


def check_trainable(model: CaptionerModel) -> None:
    if not any(weight.requires_grad for weight in model.parameters()):
        raise model.fault("has no trainable weight. Leave a layer unfrozen.")
    pixels, tokens = _inputs(model, _SHORT_LENGTH)
    check_gradients(model.captioner.name, model, lambda: model.logits(pixels, tokens))


@torch.no_grad()
def warn_if_images_are_ignored(model: CaptionerModel, context: Context) -> None:
    pixels, tokens = _inputs(model.eval(), _SHORT_LENGTH)
    if torch.equal(model.logits(pixels, tokens), model.logits(255 - pixels // 4, tokens)):
        context.warn(
            f"The network of '{model.captioner.name}' gives the same logits for different images, "
            "so its captions will not depend on them. Check that `forward` uses the images."
        )


def _check_steps(model: CaptionerModel, pixels: Tensor, tokens: Tensor, logits: Tensor) -> None:
    """The two rows swap places at each step, as beams do."""
    swap = torch.tensor([1, 0], device=tokens.device)
    with _explaining_failure(model, "token by token", pixels, tokens):
        step = model.stepper(pixels)
        for at in range(tokens.shape[1]):
            tokens, logits = tokens[swap], logits[swap]
            found, expected = step(swap, tokens[:, at].contiguous()), logits[:, at]
            if found.shape != expected.shape or _differ(found, expected, _OTHER_SHAPES):
                remedy = "A position's logits must not depend on the number of tokens."
                if hasattr(model.network, "stepper"):
                    remedy = "Its `stepper` must give one position's, and follow `parents`."
                elif model.splits_off_encoder:
                    remedy = "`decode(encode(images), tokens)` must equal `forward`."
                raise model.fault(f"gives other logits token by token than at once. {remedy}")


def _inputs(model: CaptionerModel, limit: int | None = None) -> tuple[Tensor, Tensor]:
    """Return two images, and two captions that share only the start token."""
    options, vocabulary = model.captioner, model.vocabulary
    longest = max(options.train_tokens + 1, options.max_tokens)
    offsets = torch.arange(2)[:, None] + torch.arange(longest)[:limit]
    tokens = vocabulary.unknown + offsets % (len(vocabulary) - vocabulary.unknown)
    tokens[:, 0] = vocabulary.start
    return model.trial_pixels(), tokens.to(model.mean.device)


def _differ(first: Tensor, second: Tensor, limit: float = _SAME_SHAPES) -> bool:
    first, second = (logits.float().log_softmax(dim=-1) for logits in (first, second))
    return not torch.allclose(first, second, atol=limit, equal_nan=True)


@contextmanager
def _explaining_failure(
    model: CaptionerModel, where: str, pixels: Tensor, tokens: Tensor
) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, AssertionError, ValueError, IndexError, TypeError) as error:
        options = model.captioner
        raise model.fault(
            f"fails {where}, on images of shape {tuple(pixels.shape)} and tokens of shape "
            f"{tuple(tokens.shape)}: {brief_cause(error)}. Check its layers against image_size="
            f"{options.image_size}, train_tokens={options.train_tokens} (plus the start token) "
            f"and max_tokens={options.max_tokens}."
        ) from error
