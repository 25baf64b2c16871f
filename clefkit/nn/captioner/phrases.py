"""How likely a captioner finds a phrase, and a heat map from the gradient of that."""

from collections.abc import Sequence
from itertools import takewhile

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from clefkit.api import Context, ImageFile, brief_cause
from clefkit.nn.batching import map_in_batches
from clefkit.nn.captioner.model import CaptionModel

_BATCH_SIZE = 8


@torch.no_grad()
def phrase_probabilities(
    model: CaptionModel,
    images: Sequence[ImageFile],
    caption: str,
    spans: Sequence[tuple[int, int]],
    context: Context,
) -> NDArray[np.float32]:
    """Return images x spans: the geometric mean of the probabilities of each span's tokens."""
    tokens, in_phrase = _phrase_tokens(model, caption, spans)
    load, lengths = model.encoder.loader(images, context, once=True), in_phrase.sum(1)

    def work(batch: Sequence[int]) -> list[Tensor]:
        totals = _log_probabilities(model, model.features(load(batch)), tokens, in_phrase).cpu()
        return list((totals / lengths).exp().nan_to_num())

    return torch.stack(list(map_in_batches(work, range(len(images)), _BATCH_SIZE))).numpy()


def phrase_maps(
    model: CaptionModel,
    image: ImageFile,
    caption: str,
    spans: Sequence[tuple[int, int]],
    context: Context,
) -> NDArray[np.float32] | None:
    """Return a heat map for each span, or None if the model gives no gradients for the pixels."""
    tokens, in_phrase = _phrase_tokens(model, caption, spans)
    if not in_phrase.any():
        return None
    try:
        return model.encoder.heat_maps(
            image,
            lambda features: _log_probabilities(model, features, tokens, in_phrase),
            model.decoder,
        )
    except RuntimeError as error:  # Training needs no gradient for the pixels, so may have worked.
        context.warn(
            f"The network of '{model.options.name}' gives no gradients for its pixels, so its heat "
            f"maps come from occlusion. torch says: {brief_cause(error)}."
        )
        return None


def _log_probabilities(
    model: CaptionModel, features: Tensor, tokens: Tensor, in_phrase: Tensor
) -> Tensor:
    """Return images x phrases, by teacher forcing."""
    targets = tokens.to(features.device).expand(len(features), -1)
    return model.token_log_probs(features, targets) @ in_phrase.to(features.device).T


def _phrase_tokens(
    model: CaptionModel, caption: str, spans: Sequence[tuple[int, int]]
) -> tuple[Tensor, Tensor]:
    """Return the caption's tokens, and for each span a row with a 1 at each of its tokens."""

    def encode(text: str) -> list[int]:
        return model.decoder.encode(model.options.target_text(text))

    # Another member's caption may have more tokens than this decoder has positions.
    tokens = encode(caption)[: max(model.options.train_tokens, model.options.max_tokens - 1)]
    tokens.append(model.vocabulary.end)  # The decoder needs a token, and may know no word of it.
    in_phrase = torch.zeros(len(spans), len(tokens))
    for row, (start, end) in zip(in_phrase, spans, strict=True):
        pairs = zip(tokens, encode(caption[:start]), strict=False)
        before = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
        row[before : min(len(encode(caption[:end])), len(tokens) - 1)] = 1
    return torch.tensor(tokens, dtype=torch.int64), in_phrase
