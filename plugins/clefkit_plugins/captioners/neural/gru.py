"""The GRU decoder of `cnn-rnn`."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import torch
from safetensors.torch import load_model, save_file
from torch import Tensor, nn
from torch.nn import functional

from clefkit.api import ClefkitError, Context
from clefkit.nn import Step, VocabularyInfo, WordVocabulary, autocast
from clefkit_plugins.captioners.neural.decoder import Decoder
from clefkit_plugins.captioners.neural.options import GruOptions

_WORDS = "words.json"
_WEIGHTS = "gru.safetensors"


class GruDecoder(Decoder):
    """The image sets the initial state, and is concatenated to every input and output."""

    def __init__(self, options: GruOptions, shape: Sequence[int], words: WordVocabulary) -> None:
        super().__init__()
        self._vocabulary = words
        self._min_count = options.min_count
        width, hidden = options.embedding, options.hidden
        self.dropout = nn.Dropout(options.dropout)
        self.image = nn.Linear(math.prod(shape), width)
        self.first_state = nn.Linear(width, hidden)
        self.gru = nn.GRU(2 * width, hidden, batch_first=True)
        self.mixer = nn.Linear(hidden + width, width)
        # Tied input and output embeddings: half as many weights to learn from few captions.
        self.words = nn.Parameter(torch.randn(len(words), width) / math.sqrt(width))
        self.word_bias = nn.Parameter(torch.zeros(len(words)))

    @classmethod
    def create(
        cls, options: GruOptions, shape: Sequence[int], captions: Sequence[str], context: Context
    ) -> Self:
        decoder = cls(options, shape, WordVocabulary().extended(captions, options.min_count))
        if not decoder.vocabulary_info().is_word.any():
            raise ClefkitError(
                f"No word occurs {options.min_count} times in the training captions. "
                "Lower min_count."
            )
        tokens = [
            token for text in captions for token in (*decoder.encode(text), WordVocabulary.end)
        ]
        counts = torch.tensor(tokens).bincount(minlength=len(decoder.words)) + 1
        # This spares the first epochs the work of learning how common each word is.
        decoder.word_bias.data = (counts / counts.sum()).log()
        return decoder

    @classmethod
    def load(cls, options: GruOptions, shape: Sequence[int], folder: Path) -> Self:
        decoder = cls(options, shape, WordVocabulary(json.loads((folder / _WORDS).read_bytes())))
        load_model(decoder, folder / _WEIGHTS)
        return decoder

    def save(self, folder: Path) -> None:
        (folder / _WORDS).write_text(json.dumps(self._vocabulary.tokens))
        save_file({key: value.cpu() for key, value in self.state_dict().items()}, folder / _WEIGHTS)

    def adapt(self, captions: Sequence[str]) -> None:
        """Add the new words, each with the unknown token's embedding and the lowest bias."""
        self._vocabulary = self._vocabulary.extended(captions, self._min_count)
        new = len(self._vocabulary) - len(self.words)
        embeddings, bias = self.words.data, self.word_bias.data
        unknown = embeddings[WordVocabulary.unknown]
        self.words = nn.Parameter(torch.cat([embeddings, unknown.expand(new, -1)]))
        self.word_bias = nn.Parameter(torch.cat([bias, bias.min().expand(new)]))

    def vocabulary_info(self) -> VocabularyInfo:
        return self._vocabulary.info()

    def embeddings(self) -> Tensor:
        return self.words

    def encode(self, text: str) -> list[int]:
        return self._vocabulary.encode(text)

    def decode(self, tokens: Sequence[int]) -> str:
        return self._vocabulary.decode(tokens)

    def forward(self, memory: Tensor, tokens: Tensor) -> Tensor:
        return self._run_gru(*self._embed_image(memory), tokens)[0]

    def stepper(self, memory: Tensor) -> Step:
        image, state = self._embed_image(memory)

        def step(parents: Tensor, tokens: Tensor) -> Tensor:
            nonlocal image, state
            image = image[parents]
            logits, state = self._run_gru(image, state[:, parents].contiguous(), tokens[:, None])
            return logits[:, 0]

        return step

    def _embed_image(self, memory: Tensor) -> tuple[Tensor, Tensor]:
        image = self.dropout(self.image(self.dropout(memory.flatten(1))).tanh())
        return image, self.first_state(image).tanh()[None]

    def _run_gru(self, image: Tensor, state: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        image = image[:, None].expand(-1, tokens.shape[1], -1)
        words = functional.embedding(tokens, self.words) * math.sqrt(self.words.shape[1])
        inputs = torch.cat([self.dropout(words), image], dim=2)
        with autocast(torch.float32):  # Else cuDNN would copy and cast the weights in each call.
            outputs, state = self.gru(inputs.float(), state.float())
        mixed = self.mixer(torch.cat([self.dropout(outputs), image], dim=2)).tanh()
        return functional.linear(self.dropout(mixed), self.words, self.word_bias), state
