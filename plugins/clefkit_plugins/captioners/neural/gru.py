"""The decoder of `cnn-rnn`."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Self

import torch
from safetensors.torch import load_model, save_file
from torch import Tensor, nn
from torch.nn import functional

from clefkit.api import ClefkitError, Context
from clefkit_plugins.captioners.neural.decoder import Decoder
from clefkit_plugins.generation.search import Step, VocabularyInfo
from clefkit_plugins.text.word_vocabulary import END, START, UNKNOWN, WordVocabulary

if TYPE_CHECKING:
    from clefkit_plugins.captioners.neural.cnn_rnn import CnnRnn

_WORDS = "words.json"
_WEIGHTS = "gru.safetensors"


class GruDecoder(Decoder):
    """The image sets the GRU's first state, and is joined to its every input and output."""

    def __init__(self, options: CnnRnn, shape: Sequence[int], vocabulary: WordVocabulary) -> None:
        super().__init__()
        self._vocabulary = vocabulary
        self._min_count = options.min_count
        width, hidden = options.embedding, options.hidden
        self.dropout = nn.Dropout(options.dropout)
        self.image = nn.Linear(math.prod(shape), width)
        self.first_state = nn.Linear(width, hidden)
        self.gru = nn.GRU(2 * width, hidden, batch_first=True)
        self.mixer = nn.Linear(hidden + width, width)
        # One matrix reads and writes words, which halves what few captions must teach.
        self.words = nn.Parameter(torch.randn(len(vocabulary), width) / math.sqrt(width))
        self.word_bias = nn.Parameter(torch.zeros(len(vocabulary)))

    @classmethod
    def create(
        cls, options: CnnRnn, shape: Sequence[int], captions: Sequence[str], context: Context
    ) -> Self:
        decoder = cls(options, shape, WordVocabulary().extended(captions, options.min_count))
        if not decoder.symbols().wordy.any():
            raise ClefkitError(
                f"No word comes {options.min_count} times in the training captions. "
                "Lower min_count."
            )
        tokens = [token for text in captions for token in (*decoder.encode(text), END)]
        counts = torch.tensor(tokens).bincount(minlength=len(decoder.words)) + 1
        # This spares the first epochs the work of learning how common each word is.
        decoder.word_bias.data = (counts / counts.sum()).log()
        return decoder

    @classmethod
    def load(cls, options: CnnRnn, shape: Sequence[int], folder: Path) -> Self:
        decoder = cls(options, shape, WordVocabulary(json.loads((folder / _WORDS).read_bytes())))
        load_model(decoder, folder / _WEIGHTS)
        return decoder

    def save(self, folder: Path) -> None:
        (folder / _WORDS).write_text(json.dumps(self._vocabulary.tokens))
        save_file({key: value.cpu() for key, value in self.state_dict().items()}, folder / _WEIGHTS)

    def adapt(self, captions: Sequence[str]) -> None:
        """Add the words that are new. Each starts as the unknown word, but as rare as any."""
        self._vocabulary = self._vocabulary.extended(captions, self._min_count)
        new = len(self._vocabulary) - len(self.words)
        words, bias = self.words.data, self.word_bias.data
        self.words = nn.Parameter(torch.cat([words, words[UNKNOWN].expand(new, -1)]))
        self.word_bias = nn.Parameter(torch.cat([bias, bias.min().expand(new)]))

    def symbols(self) -> VocabularyInfo:
        texts = (self.decode([token]) for token in range(len(self._vocabulary)))
        return VocabularyInfo.of(texts, start=START, end=END, banned=(START, UNKNOWN))

    def token_vectors(self) -> Tensor:
        return self.words

    def encode(self, text: str) -> list[int]:
        return self._vocabulary.encode(text)

    def decode(self, tokens: Sequence[int]) -> str:
        return self._vocabulary.decode(tokens)

    def forward(self, memory: Tensor, tokens: Tensor) -> Tensor:
        return self._advance(*self._begin(memory), tokens)[0]

    def stepper(self, memory: Tensor) -> Step:
        image, state = self._begin(memory)

        def step(parents: Tensor, tokens: Tensor) -> Tensor:
            nonlocal image, state
            image = image[parents]
            logits, state = self._advance(image, state[:, parents].contiguous(), tokens[:, None])
            return logits[:, 0]

        return step

    def _begin(self, memory: Tensor) -> tuple[Tensor, Tensor]:
        image = self.dropout(self.image(self.dropout(memory.flatten(1))).tanh())
        return image, self.first_state(image).tanh()[None]

    def _advance(self, image: Tensor, state: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        image = image[:, None].expand(-1, tokens.shape[1], -1)
        words = functional.embedding(tokens, self.words) * math.sqrt(self.words.shape[1])
        inputs = torch.cat([self.dropout(words), image], dim=2)
        outputs, state = self.gru(inputs, state.to(inputs.dtype))
        mixed = self.mixer(torch.cat([self.dropout(outputs), image], dim=2)).tanh()
        return functional.linear(self.dropout(mixed), self.words, self.word_bias), state
