"""How likely a neural captioner finds a phrase, and a heat map from the gradient of that."""

from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from clefkit.api import Context, ImageFile
from clefkit.nn import (
    Backbone,
    best_device,
    gradient_maps,
    image_batches,
    kept_encoder,
    map_in_batches,
)
from clefkit_plugins.captioners.neural.encoder import centre_crop
from clefkit_plugins.captioners.neural.model import CaptionModel, target_text
from clefkit_plugins.captioners.neural.options import CaptionerOptions

_BATCH_SIZE = 8


@torch.no_grad()
def phrase_probabilities(
    options: CaptionerOptions,
    images: Sequence[ImageFile],
    caption: str,
    spans: Sequence[tuple[int, int]],
    folder: Path,
    context: Context,
) -> NDArray[np.float32]:
    """Each is the geometric mean over the phrase's tokens, so that a long phrase's is not tiny."""
    model = CaptionModel.load(options, folder).to(best_device()).eval()
    tokens, in_phrase = _phrase_tokens(model, caption, spans)
    load, lengths = model.encoder.loader(images, context, once=True), in_phrase.sum(1)

    def work(batch: Sequence[int]) -> list[Tensor]:
        memory = model.encoder(**{key: one.to(best_device()) for key, one in load(batch).items()})
        totals = _log_probabilities(model, memory, tokens, in_phrase).cpu()
        return list((totals / lengths).exp().nan_to_num())

    return torch.stack(list(map_in_batches(work, range(len(images)), _BATCH_SIZE))).numpy()


def phrase_maps(
    options: CaptionerOptions,
    image: ImageFile,
    caption: str,
    spans: Sequence[tuple[int, int]],
    folder: Path,
    context: Context,
) -> NDArray[np.float32] | None:
    if not Backbone.can_load(kept_encoder(folder)):
        return None
    model, backbone = context.load_once("gradients", lambda: _load(options, folder))
    tokens, in_phrase = _phrase_tokens(model, caption, spans)
    if not in_phrase.any():
        return None
    device = best_device()

    def log_probabilities(pixels: Tensor) -> Tensor:
        memory = model.encoder.from_features(backbone(pixels))
        return _log_probabilities(model, memory, tokens, in_phrase)

    config, side = model.encoder.config, backbone.image_size
    if config.short_side is None:
        [pixels], shape = image_batches([image], side), None
    else:
        pixels, shape = centre_crop(image, config.short_side, side)
    maps = gradient_maps(backbone, pixels.to(device), log_probabilities, pooled=config.pool_to == 1)
    return maps if maps is None or shape is None else _uncropped(maps, side, shape)


def _log_probabilities(
    model: CaptionModel, memory: Tensor, tokens: Tensor, in_phrase: Tensor
) -> Tensor:
    """Return images x phrases, by teacher forcing."""
    targets = tokens.to(memory.device).expand(len(memory), -1)
    return model.token_log_probs(memory, targets) @ in_phrase.to(memory.device).T


def _load(options: CaptionerOptions, folder: Path) -> tuple[CaptionModel, Backbone]:
    model = CaptionModel.load(options, folder).to(best_device()).eval()
    return model, model.encoder.backbone or Backbone.load(kept_encoder(folder)).to(best_device())


def _phrase_tokens(
    model: CaptionModel, caption: str, spans: Sequence[tuple[int, int]]
) -> tuple[Tensor, Tensor]:
    """Return the caption's tokens, and for each span a row with a 1 at each of its tokens."""

    def encode(text: str) -> list[int]:
        return model.decoder.encode(target_text(text, model.options))

    # Another member's caption may have more tokens than this decoder has positions.
    tokens = encode(caption)[: max(model.options.train_tokens, model.options.max_tokens - 1)]
    tokens.append(model.vocabulary.end)  # The decoder needs a token, and may know no word of it.
    in_phrase = torch.zeros(len(spans), len(tokens))
    for row, (start, end) in zip(in_phrase, spans, strict=True):
        pairs = zip(tokens, encode(caption[:start]), strict=False)
        before = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
        row[before : min(len(encode(caption[:end])), len(tokens) - 1)] = 1
    return torch.tensor(tokens, dtype=torch.int64), in_phrase


def _uncropped(maps: NDArray[np.float32], side: int, shape: tuple[int, int]) -> NDArray[np.float32]:
    """Place the maps of a centre crop in the whole image, whose margins the model never sees."""
    crops = functional.interpolate(torch.from_numpy(maps)[None], side, mode="bilinear")[0]
    margins = [((length - side) // 2, (length - side + 1) // 2) for length in shape]
    return np.pad(crops.numpy(), [(0, 0), *margins])
