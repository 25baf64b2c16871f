"""Tiny networks for `TorchCaptioner`, and a captioner that takes any of them by name."""

import torch
from torch import nn

from clefkit import TorchCaptioner
from clefkit.api import hookimpl

WIDTH = 16


class Transformer(nn.Module):
    """It has only `forward`, tied embeddings, and a lazy layer."""

    causal = True

    def __init__(self, size):
        super().__init__()
        self.backbone = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.LazyLinear(WIDTH))
        self.words, self.positions = nn.Embedding(size, WIDTH), nn.Embedding(12, WIDTH)
        self.layer = nn.TransformerEncoderLayer(WIDTH, 2, 32, dropout=0.05, batch_first=True)
        self.head = nn.Linear(WIDTH, size)
        self.head.weight = self.words.weight

    def forward(self, images, tokens):
        return self.logits(self.backbone(images), tokens)

    def logits(self, features, tokens):
        length, device = tokens.shape[1], tokens.device
        inputs = self.words(tokens) + self.positions(torch.arange(length, device=device))
        mask = nn.Transformer.generate_square_subsequent_mask(length, device)
        return self.head(self.layer(inputs + features[:, None], mask if self.causal else None))


class Split(Transformer):
    def encode(self, images):
        return self.backbone(images)

    def decode(self, features, tokens):
        return self.logits(features, tokens)


class Recurrent(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.backbone = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, WIDTH))
        self.words = nn.Embedding(size, WIDTH)
        self.gru = nn.GRU(WIDTH, WIDTH, batch_first=True)
        self.head = nn.Linear(WIDTH, size)

    def forward(self, images, tokens):
        return self.head(self.gru(self.words(tokens) + self.backbone(images)[:, None])[0])


class Stepping(Recurrent):
    def stepper(self, images):
        features = self.backbone(images)
        state = features.new_zeros(1, *features.shape)

        def step(parents, tokens):
            nonlocal features, state
            features = features[parents]
            output, state = self.gru((self.words(tokens) + features)[:, None], state[:, parents])
            return self.head(output[:, 0])

        return step


class Own(TorchCaptioner):
    name = "own"

    network: str = "Split"
    image_size: int = 8
    train_tokens: int = 8
    max_tokens: int = 9
    lr: float = 0.02

    def make_network(self, vocabulary, pretrained):
        return globals()[self.network](len(vocabulary))


@hookimpl
def clefkit_plugins():
    return [Own]
