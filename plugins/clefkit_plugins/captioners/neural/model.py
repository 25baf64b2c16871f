"""A captioner's encoder and decoder together: how they are stored, and how they write."""

from __future__ import annotations

import json
import random
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Self

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from clefkit.api import Context, ImageFile
from clefkit.nn import kept_encoder
from clefkit_plugins.captioners.neural.decoder import Decoder
from clefkit_plugins.captioners.neural.encoder import CaptionEncoder
from clefkit_plugins.captioners.neural.plugins import TrainedCaptioner
from clefkit_plugins.generation.dmmcs import Lexicon
from clefkit_plugins.generation.options import DecodingOptions
from clefkit_plugins.generation.search import Guide, VocabularyInfo, sample, search
from clefkit_plugins.metrics.text import clean

PADDING = -100

_DESIGN = "design.json"
_SCALE = "scale.safetensors"
# The most captions in progress at once, and the most image vectors that they may read together.
_ROWS = 128
_VECTORS = 16_384


class CaptionModel(nn.Module):
    def __init__(
        self, options: TrainedCaptioner, encoder: CaptionEncoder, decoder: Decoder
    ) -> None:
        super().__init__()
        self.options = options
        self.encoder = encoder
        self.decoder = decoder

    @classmethod
    def load(cls, options: TrainedCaptioner, folder: Path) -> Self:
        options = with_stored_design(options, folder)
        scale = load_file(folder / _SCALE)
        encoder = CaptionEncoder(options.view(), kept_encoder(folder), scale["centre"].shape)
        encoder.centre, encoder.spread = scale["centre"], scale["spread"]
        return cls(options, encoder, options.decoder_class().load(options, encoder.shape, folder))

    def save(self, folder: Path) -> None:
        design = self.options.model_dump_json(include=set(self.options.design))
        (folder / _DESIGN).write_text(design, encoding="utf-8")
        scale = {"centre": self.encoder.centre.cpu(), "spread": self.encoder.spread.cpu()}
        save_file(scale, folder / _SCALE)
        self.encoder.keep_backbone(folder)
        self.decoder.save(folder)

    @cached_property
    def _vocabulary(self) -> VocabularyInfo:
        return self.decoder.symbols()

    @property
    def symbols(self) -> VocabularyInfo:
        return self._vocabulary.to(self.encoder.centre.device)

    def lexicon(self) -> Lexicon:
        return Lexicon(
            encode=self.decoder.encode,
            vectors=self.decoder.token_vectors(),
            wordy=self.symbols.wordy,
            respell=clean if self.options.clean_text else str.lower,
        )

    def log_likelihood(self, memory: Tensor, targets: Tensor, *, ban: bool = False) -> Tensor:
        """Return each padded caption's log-probability; with `ban`, as `sample` would draw it."""
        symbols = self.symbols
        tokens = functional.pad(targets[:, :-1], (1, 0), value=symbols.start)
        logits = self.decoder(memory, tokens.masked_fill(tokens == PADDING, symbols.end)).float()
        if ban:
            logits = logits.masked_fill(symbols.banned, -torch.inf)
            wordless = symbols.wordy[tokens.clamp(min=0)].cumsum(dim=1) == 0
            logits[..., symbols.end].masked_fill_(wordless, -torch.inf)
        losses = functional.cross_entropy(
            logits.flatten(0, 1), targets.flatten(), ignore_index=PADDING, reduction="none"
        )
        return -losses.view_as(targets).sum(dim=1)

    @torch.no_grad()
    def write(
        self,
        images: Sequence[ImageFile],
        decoding: DecodingOptions,
        context: Context,
        *,
        candidates: int = 1,
        seed: int = 0,
        guide_of: Callable[[Sequence[int]], Guide] | None = None,
    ) -> Iterator[list[str]]:
        """Yield each image's candidates, best first. `guide_of` gets each batch's positions."""
        self.decoder.check_length("max_tokens", decoding.max_tokens)
        load, device = self.encoder.loader(images, context, once=True), self.encoder.centre.device
        rows = min(_ROWS, _VECTORS // self.encoder.shape[0])
        size = max(1, rows // (candidates if decoding.samples else decoding.beams))
        for start in range(0, len(images), size):
            batch = range(start, min(start + size, len(images)))
            memory = self.encoder(**{key: value.to(device) for key, value in load(batch).items()})
            step = self.decoder.stepper(memory)
            if decoding.samples:
                seeds = [sample_seeds(images[at], seed, candidates) for at in batch]
                found = sample(step, seeds, self.symbols, decoding)
            else:
                guide = guide_of(batch) if guide_of else None
                found = search(step, len(batch), self.symbols, decoding, guide)
            for captions in found:
                yield [self.decoder.decode(caption.tokens) for caption in captions[:candidates]]


def with_stored_design(options: TrainedCaptioner, folder: Path) -> TrainedCaptioner:
    return options.model_copy(update=json.loads((folder / _DESIGN).read_bytes()))


def padded(captions: Sequence[Sequence[int]]) -> Tensor:
    rows = [torch.tensor(caption) for caption in captions]
    return pad_sequence(rows, batch_first=True, padding_value=PADDING)


def sample_seeds(image: ImageFile, seed: int, count: int) -> list[int]:
    """Seed by the pixels, so that a sample depends on no other image, nor on their order."""
    chance = random.Random(f"{seed}:{image.digest}")
    return [chance.getrandbits(63) for _ in range(count)]
