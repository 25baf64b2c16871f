"""A captioner's encoder and decoder as one model: loading, saving, likelihood and generation."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Self

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from clefkit.api import Context, DecodingOptions, ImageFile
from clefkit.nn import (
    IGNORED,
    ConceptGuide,
    Guide,
    Hypothesis,
    Lexicon,
    VocabularyInfo,
    autocast,
    beam_search,
    choose_precision,
    kept_encoder,
    map_in_batches,
    sample,
    sample_seeds,
)
from clefkit_plugins.captioners.neural.decoder import Decoder
from clefkit_plugins.captioners.neural.encoder import CaptionEncoder, Loader
from clefkit_plugins.captioners.neural.gru import GruDecoder
from clefkit_plugins.captioners.neural.options import (
    DESIGN,
    CaptionerOptions,
    GruOptions,
    stored_design,
)
from clefkit_plugins.metrics.text import clean

_SCALE = "scale.safetensors"
# Limits on a decoding batch: its beams or samples, and the image vectors that they attend to.
# On CUDA, batches grow from here.
_MAX_ROWS = 128
_MAX_VECTORS = 16_384


class CaptionModel(nn.Module):
    def __init__(
        self, options: CaptionerOptions, encoder: CaptionEncoder, decoder: Decoder
    ) -> None:
        super().__init__()
        self.options = options
        self.encoder = encoder
        self.decoder = decoder

    @classmethod
    def load(cls, options: CaptionerOptions, folder: Path) -> Self:
        options = with_stored_design(options, folder)
        config, scale = options.encoder_config(), load_file(folder / _SCALE)
        encoder = CaptionEncoder(config, kept_encoder(folder), scale["centre"].shape)
        encoder.centre, encoder.spread = scale["centre"], scale["spread"]
        return cls(options, encoder, decoder_class(options).load(options, encoder.shape, folder))

    def save(self, folder: Path) -> None:
        design = self.options.model_dump_json(include=set(self.options.design))
        (folder / DESIGN).write_text(design, encoding="utf-8")
        scale = {"centre": self.encoder.centre.cpu(), "spread": self.encoder.spread.cpu()}
        save_file(scale, folder / _SCALE)
        self.encoder.save_backbone(folder)
        self.decoder.save(folder)

    @cached_property
    def _vocabulary(self) -> VocabularyInfo:
        return self.decoder.vocabulary_info()

    @property
    def vocabulary(self) -> VocabularyInfo:
        return self._vocabulary.to(self.encoder.centre.device)

    def lexicon(self) -> Lexicon:
        return Lexicon(
            encode=self.decoder.encode,
            embeddings=self.decoder.embeddings(),
            is_word=self.vocabulary.is_word,
            normalise=clean if self.options.clean_text else str.lower,
        )

    def logits(self, memory: Tensor, targets: Tensor) -> Tensor:
        """Return the logits at each position of the padded captions, by teacher forcing."""
        vocabulary = self.vocabulary
        tokens = functional.pad(targets[:, :-1], (1, 0), value=vocabulary.start)
        logits: Tensor = self.decoder(memory, tokens.masked_fill(tokens == IGNORED, vocabulary.end))
        return logits

    def log_likelihood(self, memory: Tensor, targets: Tensor) -> Tensor:
        """Return each padded caption's log-probability."""
        return self.token_log_probs(memory, targets).sum(dim=1)

    def token_log_probs(self, memory: Tensor, targets: Tensor) -> Tensor:
        """Return each token's log-probability, or 0 for padding."""
        logits = self.logits(memory, targets).float().flatten(0, 1)
        losses = functional.cross_entropy(
            logits, targets.flatten(), ignore_index=IGNORED, reduction="none"
        )
        return -losses.view_as(targets)

    def search(
        self,
        memory: Tensor,
        decoding: DecodingOptions,
        seeds: Sequence[Sequence[int]] = (),
        guide: Guide | None = None,
    ) -> list[list[Hypothesis]]:
        step = self.decoder.stepper(memory)
        if decoding.samples:
            return sample(step, seeds, self.vocabulary, decoding)
        return beam_search(step, len(memory), self.vocabulary, decoding, guide)

    def generate(
        self,
        images: Sequence[ImageFile],
        decoding: DecodingOptions,
        context: Context,
        *,
        candidates: int = 1,
        dmmcs: ConceptGuide | None = None,
    ) -> Iterator[list[str]]:
        """Yield each image's candidates, best first."""
        self.decoder.check_length("max_tokens", decoding.max_tokens)
        load = self.encoder.loader(images, context, once=True)
        dtype = choose_precision("model", self, context)

        def decode(batch: Sequence[int]) -> list[list[str]]:
            seed = self.options.seed
            seeds = [sample_seeds(images[at], seed, candidates) for at in batch if decoding.samples]
            guide = dmmcs.for_batch(batch) if dmmcs else None
            found = self._decode(load(batch), decoding, dtype, seeds, guide)
            return [[self.decoder.decode(one.tokens) for one in own[:candidates]] for own in found]

        size = self._batch_size(candidates if decoding.samples else decoding.beams)
        return map_in_batches(decode, range(len(images)), size)

    def greedy_captions(self, load: Loader, indices: Sequence[int], context: Context) -> list[str]:
        """Caption some of a loader's images as training does. No other process need take part."""
        # The user's decoding options are not in the fit's cache key, so must not affect the fit.
        greedy = DecodingOptions(max_tokens=self.options.train_tokens)
        dtype = choose_precision("model", self, context)

        def decode(batch: Sequence[int]) -> list[str]:
            found = self._decode(load(batch), greedy, dtype)
            return [self.decoder.decode(best.tokens) for best, *_ in found]

        return list(map_in_batches(decode, indices, self._batch_size(1)))

    def _batch_size(self, rows_per_image: int) -> int:
        return max(1, min(_MAX_ROWS, _MAX_VECTORS // self.encoder.shape[0]) // rows_per_image)

    @torch.no_grad()
    def _decode(
        self,
        inputs: Mapping[str, Tensor],
        decoding: DecodingOptions,
        dtype: torch.dtype,
        seeds: Sequence[Sequence[int]] = (),
        guide: Guide | None = None,
    ) -> list[list[Hypothesis]]:
        device = self.encoder.centre.device
        with autocast(dtype):  # One block for all steps, so that each weight is cast once.
            memory = self.encoder(**{key: value.to(device) for key, value in inputs.items()})
            return self.search(memory, decoding, seeds, guide)


def decoder_class(options: CaptionerOptions) -> type[Decoder]:
    if isinstance(options, GruOptions):
        return GruDecoder
    # Imported late, so that `cnn-rnn` does not wait for transformers to load.
    from clefkit_plugins.captioners.neural.transformer import TransformerDecoder

    return TransformerDecoder


def with_stored_design(options: CaptionerOptions, folder: Path) -> CaptionerOptions:
    return options.model_copy(update=stored_design(folder))


def target_text(caption: str, options: CaptionerOptions) -> str:
    """Return a caption as the decoder learns to write it."""
    return " ".join((clean(caption) if options.clean_text else caption).split())


def padded(captions: Sequence[Sequence[int]]) -> Tensor:
    rows = [torch.tensor(caption) for caption in captions]
    return pad_sequence(rows, batch_first=True, padding_value=IGNORED)
