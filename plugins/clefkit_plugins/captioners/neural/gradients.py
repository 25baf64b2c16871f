"""A neural captioner's heat map for a phrase, from the gradient of the phrase's log-probability."""

from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from clefkit.api import Context, ImageFile
from clefkit.nn import Backbone, best_device, gradient_maps, image_batches, kept_encoder
from clefkit_plugins.captioners.neural.encoder import centre_crop
from clefkit_plugins.captioners.neural.model import CaptionModel
from clefkit_plugins.captioners.neural.options import CaptionerOptions
from clefkit_plugins.metrics.text import clean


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
        targets = tokens.to(device).expand(len(pixels), -1)
        logits = model.logits(model.encoder.from_features(backbone(pixels)), targets)
        per_token = -functional.cross_entropy(logits.mT, targets, reduction="none")
        return per_token @ in_phrase.to(device).T

    config, side = model.encoder.config, backbone.image_size
    if config.short_side is None:
        [pixels], shape = image_batches([image], side), None
    else:
        pixels, shape = centre_crop(image, config.short_side, side)
    maps = gradient_maps(backbone, pixels.to(device), log_probabilities, pooled=config.pool_to == 1)
    return maps if maps is None or shape is None else _uncropped(maps, side, shape)


def _load(options: CaptionerOptions, folder: Path) -> tuple[CaptionModel, Backbone]:
    model = CaptionModel.load(options, folder).to(best_device()).eval()
    return model, model.encoder.backbone or Backbone.load(kept_encoder(folder)).to(best_device())


def _phrase_tokens(
    model: CaptionModel, caption: str, spans: Sequence[tuple[int, int]]
) -> tuple[Tensor, Tensor]:
    """Return the caption's tokens, and for each span a row with a 1 at each of its tokens."""

    def encode(text: str) -> list[int]:
        words = (clean(text) if model.options.clean_text else text).split()
        return model.decoder.encode(" ".join(words))

    # Another member's caption may have more tokens than this decoder has positions.
    tokens = encode(caption)[: max(model.options.train_tokens, model.options.max_tokens)]
    in_phrase = torch.zeros(len(spans), len(tokens))
    for row, (start, end) in zip(in_phrase, spans, strict=True):
        pairs = zip(tokens, encode(caption[:start]), strict=False)
        before = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
        row[before : len(encode(caption[:end]))] = 1
    return torch.tensor(tokens, dtype=torch.int64), in_phrase


def _uncropped(maps: NDArray[np.float32], side: int, shape: tuple[int, int]) -> NDArray[np.float32]:
    """Place the maps of a centre crop in the whole image, whose margins the model never sees."""
    crops = functional.interpolate(torch.from_numpy(maps)[None], side, mode="bilinear")[0]
    margins = [((length - side) // 2, (length - side + 1) // 2) for length in shape]
    return np.pad(crops.numpy(), [(0, 0), *margins])
