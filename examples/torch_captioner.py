"""Captioners made of a torch module, which clefkit trains and decodes.

clefkit run build --captioner ./examples/torch_captioner.py:Mine:lr=1e-3,beams=3
clefkit run build --captioner ./examples/torch_captioner.py:OnFeatures:freeze=true
"""

from torch import nn

from clefkit.nn import BackboneCaptioner, TorchCaptioner


class Network(nn.Module):
    """A convolution and a GRU. `forward` is all that clefkit needs."""

    def __init__(self, vocabulary_size, width):
        super().__init__()
        layers = [nn.Conv2d(3, 16, 8, 8), nn.ReLU(), nn.Flatten(), nn.LazyLinear(width)]
        self.backbone = nn.Sequential(*layers)
        self.words = nn.Embedding(vocabulary_size, width)
        self.gru = nn.GRU(width, width, batch_first=True)
        self.head = nn.Linear(width, vocabulary_size)

    def forward(self, images, tokens):
        """Return the next token's logits at each position: captions x length x vocabulary size."""
        states, _ = self.gru(self.words(tokens) + self.backbone(images)[:, None])
        return self.head(states)


class Mine(TorchCaptioner):
    """A whole network, from pixels to words."""

    width: int = 64
    """The size of the image features, the word embeddings and the GRU's state."""
    image_size: int = 32

    def make_network(self, vocabulary, pretrained):
        return Network(len(vocabulary), self.width)


# With `forward` alone, decoding runs the whole network for every token. To decode faster, return
# one of these two instead. They write the same captions, and training still calls `forward`.


class SplitNetwork(Network):
    """Encodes each image once."""

    def encode(self, images):
        return self.backbone(images)

    def decode(self, features, tokens):
        states, _ = self.gru(self.words(tokens) + features[:, None])
        return self.head(states)


class SteppingNetwork(Network):
    """Also reads each token once, by keeping the GRU's state."""

    def stepper(self, images):
        features = self.backbone(images)
        state = features.new_zeros(1, *features.shape)

        def step(parents, tokens):
            # Row i continues row parents[i] of the previous call, so reorder all state first.
            # For a transformers model, call `cache.reorder_cache(parents)` after the first call.
            nonlocal features, state
            features = features[parents]
            output, state = self.gru((self.words(tokens) + features)[:, None], state[:, parents])
            return self.head(output[:, 0])

        return step


class FeatureDecoder(nn.Module):
    """A GRU that reads the mean of a backbone's features."""

    def __init__(self, channels, vocabulary_size):
        super().__init__()
        self.image = nn.Linear(channels, 64)
        self.words = nn.Embedding(vocabulary_size, 64)
        self.gru = nn.GRU(64, 64, batch_first=True)
        self.head = nn.Linear(64, vocabulary_size)

    def forward(self, features, tokens):  # `features` is captions x vectors x channels.
        states, _ = self.gru(self.words(tokens) + self.image(features.mean(1))[:, None])
        return self.head(states)


class OnFeatures(BackboneCaptioner):
    """Only a decoder, on any backbone."""

    def make_decoder(self, shape, vocabulary):  # `shape` is vectors x channels.
        return FeatureDecoder(shape[1], len(vocabulary))
