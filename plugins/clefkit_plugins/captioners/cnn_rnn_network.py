"""The GRU decoder of `cnn-rnn`."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from clefkit.nn import Step, autocast


class Gru(nn.Module):
    """Writes word by word. The image sets the first state, and joins every input and output."""

    def __init__(
        self, shape: Sequence[int], words: int, width: int, hidden: int, dropout: float
    ) -> None:
        super().__init__()
        self.dropout = nn.Dropout(dropout)
        self.image = nn.Linear(math.prod(shape), width)
        self.first_state = nn.Linear(width, hidden)
        self.gru = nn.GRU(2 * width, hidden, batch_first=True)
        self.mixer = nn.Linear(hidden + width, width)
        # Tied input and output embeddings: half as many weights to learn from few captions.
        self.words = nn.Parameter(torch.randn(words, width) / math.sqrt(width))
        self.word_bias = nn.Parameter(torch.zeros(words))

    def learn_frequencies(self, tokens: Sequence[int]) -> None:
        """Start each word's bias at its log frequency, which spares the first epochs that work."""
        counts = torch.tensor(tokens).bincount(minlength=len(self.words)) + 1
        self.word_bias.data = (counts / counts.sum()).log()

    def forward(self, features: Tensor, tokens: Tensor) -> Tensor:
        return self._run_gru(*self._embed_image(features), tokens)[0]

    def stepper(self, features: Tensor) -> Step:
        image, state = self._embed_image(features)

        def step(parents: Tensor, tokens: Tensor) -> Tensor:
            nonlocal image, state
            image = image[parents]
            logits, state = self._run_gru(image, state[:, parents].contiguous(), tokens[:, None])
            return logits[:, 0]

        return step

    def _embed_image(self, features: Tensor) -> tuple[Tensor, Tensor]:
        image = self.dropout(self.image(self.dropout(features.flatten(1))).tanh())
        return image, self.first_state(image).tanh()[None]

    def _run_gru(self, image: Tensor, state: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        image = image[:, None].expand(-1, tokens.shape[1], -1)
        words = functional.embedding(tokens, self.words) * math.sqrt(self.words.shape[1])
        inputs = torch.cat([self.dropout(words), image], dim=2)
        with autocast(torch.float32):  # Else cuDNN would copy and cast the weights in each call.
            outputs, state = self.gru(inputs.float(), state.float())
        mixed = self.mixer(torch.cat([self.dropout(outputs), image], dim=2)).tanh()
        return functional.linear(self.dropout(mixed), self.words, self.word_bias), state
