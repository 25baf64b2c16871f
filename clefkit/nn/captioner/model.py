"""A captioner's encoder and decoder as one model: its likelihoods, and its captions."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from clefkit.api import Context, DecodingOptions, FinishedRun, ImageFile
from clefkit.nn.batching import map_in_batches
from clefkit.nn.captioner.encoder import Encoder, Loader
from clefkit.nn.device import best_device
from clefkit.nn.generation.guidance import ConceptGuide, Lexicon
from clefkit.nn.generation.search import Guide, Hypothesis, sample_seeds, search
from clefkit.nn.generation.step import Step, VocabularyInfo
from clefkit.nn.precision import autocast, choose_precision
from clefkit.nn.rewards.loss import IGNORED, target_log_probs

if TYPE_CHECKING:
    from clefkit.nn.captioner.plugin import TorchCaptioner


class Decoder(nn.Module, ABC):
    """A network that writes text, with its tokenizer. `features` is the image encoder's output.

    Return one from a `BackboneCaptioner`'s `new_decoder` and `load_decoder`.
    """

    @abstractmethod
    def forward(self, features: Tensor, tokens: Tensor) -> Tensor:
        """Return next-token logits at each position. Padding is on the right, so needs no mask."""

    @abstractmethod
    def stepper(self, features: Tensor) -> Step:
        """Return a function that gives the distributions of `forward`, one token at a time."""

    @abstractmethod
    def encode(self, text: str) -> list[int]:
        """Return a text's tokens, with no start or end token."""

    @abstractmethod
    def decode(self, tokens: Sequence[int]) -> str:
        """Return readable text, with no special tokens."""

    @abstractmethod
    def vocabulary_info(self) -> VocabularyInfo:
        """Describe the vocabulary for the search."""

    @abstractmethod
    def embeddings(self) -> Tensor:
        """Return a vector for each token, by which guidance compares words with concepts."""

    @abstractmethod
    def save(self, folder: Path) -> None:
        """Write all that the captioner's `load_decoder` needs."""

    def adapted_to(self, captions: Sequence[str]) -> "Decoder":
        """Return this decoder with the tokens that these captions need, as `init` asks."""
        return self

    def check_length(self, option: str, tokens: int) -> None:
        """Raise `UsageError` if `option` asks for more tokens than the decoder has positions."""

    def check_before_training(self, context: Context) -> None:
        """Refuse a network that would not train, or not decode as it trains."""

    def check_after_first_epoch(self) -> None:
        """Refuse a network with a fault that its starting weights hid."""

    def check_after_training(self, context: Context) -> None:
        """Warn of a trained network that is doubtful."""


class CaptionModel(nn.Module):
    """An `Encoder` and a `Decoder`, under a captioner's options."""

    def __init__(self, options: "TorchCaptioner", encoder: Encoder, decoder: Decoder) -> None:
        super().__init__()
        self.options = options
        self.encoder = encoder
        self.decoder = decoder

    @cached_property
    def _vocabulary(self) -> VocabularyInfo:
        return self.decoder.vocabulary_info()

    @property
    def vocabulary(self) -> VocabularyInfo:
        return self._vocabulary.to(next(self.decoder.parameters()).device)

    def features(self, inputs: Mapping[str, Tensor]) -> Tensor:
        """Encode a batch from the encoder's `loader`, on the device."""
        features: Tensor = self.encoder(**{key: inputs[key].to(best_device()) for key in inputs})
        return features

    def logits(self, features: Tensor, targets: Tensor) -> Tensor:
        """Return the logits at each position of the padded captions, by teacher forcing."""
        start, end = self._vocabulary.start, self._vocabulary.end
        tokens = functional.pad(targets[:, :-1], (1, 0), value=start)
        logits: Tensor = self.decoder(features, tokens.masked_fill(tokens == IGNORED, end))
        return logits

    def token_log_probs(self, features: Tensor, targets: Tensor) -> Tensor:
        """Return each token's log-probability, or 0 for padding."""
        return target_log_probs(self.logits(features, targets), targets)

    def search(
        self,
        features: Tensor,
        decoding: DecodingOptions,
        seeds: Sequence[Sequence[int]] = (),
        guide: Guide | None = None,
    ) -> list[list[Hypothesis]]:
        step = self.decoder.stepper(features)
        return search(step, len(features), self.vocabulary, decoding, seeds, guide)

    def caption(
        self, images: Sequence[ImageFile], folder: Path, context: Context
    ) -> Iterator[list[str]]:
        """Yield each image's candidates, best first, as the captioner's options ask."""
        options, guide = self.options, None
        self.decoder.check_length("max_tokens", options.max_tokens)
        if isinstance(tagger := options.concepts, FinishedRun):
            lexicon, weight = self._lexicon(), options.concept_weight
            guide = ConceptGuide(images, lexicon, folder, tagger, weight, options.revision, context)
        load, count = self.encoder.loader(images, context, once=True), options.candidates
        seeds = [sample_seeds(image, options.seed, count) for image in images if options.samples]
        return self.generate(load, range(len(images)), options, context, count, seeds, guide)

    def generate(
        self,
        load: Loader,
        positions: Sequence[int],
        decoding: DecodingOptions,
        context: Context,
        candidates: int = 1,
        seeds: Sequence[Sequence[int]] = (),
        guide: ConceptGuide | None = None,
    ) -> Iterator[list[str]]:
        """Yield the candidates of these images of a loader. No other process need take part."""
        dtype = choose_precision("model", self, context)

        @torch.no_grad()
        def decode(batch: Sequence[int]) -> list[list[str]]:
            own_seeds = [seeds[at] for at in batch if seeds]
            own_guide = guide.for_batch(batch) if guide else None
            with autocast(dtype):  # One block for all steps, so that each weight is cast once.
                found = self.search(self.features(load(batch)), decoding, own_seeds, own_guide)
            text = self.decoder.decode
            return [[text(caption.tokens) for caption in ranked[:candidates]] for ranked in found]

        rows_per_image = candidates if decoding.samples else decoding.beams
        return map_in_batches(decode, positions, max(1, self.encoder.batch_rows // rows_per_image))

    def _lexicon(self) -> Lexicon:
        return Lexicon(
            encode=self.decoder.encode,
            embeddings=self.decoder.embeddings(),
            is_word=self.vocabulary.is_word,
            normalise=lambda name: self.options.target_text(name.lower()),
        )


def padded(captions: Sequence[Sequence[int]]) -> Tensor:
    """Return captions x length, with `IGNORED` after each caption's last token."""
    rows = [torch.tensor(caption) for caption in captions]
    return pad_sequence(rows, batch_first=True, padding_value=IGNORED)
