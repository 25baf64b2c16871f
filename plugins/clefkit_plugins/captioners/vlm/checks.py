"""Trials on a blank image, which refuse an unsuitable model before it is trained or stored."""

from typing import Any

import torch
from PIL import Image

from clefkit.api import ClefkitError, DecodingOptions, brief_cause
from clefkit.nn import NonFiniteLogitsError
from clefkit_plugins.captioners.vlm.decoding import VlmGenerator
from clefkit_plugins.captioners.vlm.loss import ReplyLoss
from clefkit_plugins.captioners.vlm.prompt_format import PromptFormat
from clefkit_plugins.captioners.vlm.quantization import without_outlier_columns

_BLANK_SIZE = (64, 64)


def check_generates(model: Any, processor: Any) -> None:
    """Write a trial caption. Give the model as prediction will load it, so an overflow shows."""
    blank, trial = Image.new("RGB", _BLANK_SIZE), DecodingOptions(beams=2, max_tokens=2)
    try:
        VlmGenerator(model, processor).generate([blank], ["?"], trial)
    except NonFiniteLogitsError:
        raise
    except Exception as error:  # Each model family fails with errors of its own.
        raise ClefkitError(
            f"vlm cannot write captions with this {model.config.model_type} model: "
            f"{brief_cause(error)}"
        ) from error


@torch.no_grad()
def check_causal(loss: ReplyLoss, prompt_format: PromptFormat) -> None:
    """A model that sees later tokens would learn to copy them, with a falling loss and no error."""
    blank = Image.new("RGB", _BLANK_SIZE)
    words, kind = prompt_format.encode("a b")[0], loss.model.config.model_type
    replies = [[word] * 4 + [prompt_format.end] for word in (words[0], words[-1])]
    loss.eval()
    try:
        with without_outlier_columns(loss):
            first, second = (
                loss.logits(**prompt_format.training_inputs([blank], ["?"], [reply]))[0, 0]
                for reply in replies
            )
    except (RuntimeError, ValueError, TypeError, IndexError, KeyError) as error:
        raise ClefkitError(f"vlm cannot train this {kind} model: {brief_cause(error)}") from error
    # In a mixture of experts, the routing of later tokens changes the rounding a little.
    tolerance = max(1e-4, 4 * torch.finfo(first.dtype).eps) * first.abs().max()
    if (first - second).abs().max() > tolerance:
        raise ClefkitError(f"vlm cannot train this {kind} model: it sees the caption in advance.")
