"""Beam search and sampling for any model that gives next-token logits.

A `Captioner` that inherits `DecodingOptions` passes `self` as the options.
"""

import torch

from clefkit.api import DecodingOptions
from clefkit.nn import VocabularyInfo, beam_search, sample, uncached_step

texts = ["", "", "chest", "CT", "mass"]  # Each token's text; empty for a special token.
vocabulary = VocabularyInfo.of(texts, start=0, end=1, banned=[0])
model = torch.randn(2, 5, 5)  # For each of two images, the logits after each token.


def next_logits(images, tokens):
    """`images` holds each row's index in the batch, and `tokens` is rows x length."""
    return model[images, tokens[:, -1]]


options = DecodingOptions(beams=3, max_tokens=6)
beams = beam_search(uncached_step(next_logits), 2, vocabulary, options)
for best, *_ in beams:
    print(best.score, [texts[token] for token in best.tokens])

seeds = [[1, 2, 3], [4, 5, 6]]  # Three samples for each image. `sample_seeds` makes real ones.
samples = sample(uncached_step(next_logits), seeds, vocabulary, DecodingOptions(top_p=0.9))
