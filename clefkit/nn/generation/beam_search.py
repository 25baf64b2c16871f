"""Batched beam search, with an optional guide. Greedy decoding is a beam of 1."""

from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor

from clefkit.api import DecodingOptions
from clefkit.nn.generation.hypotheses import Hypotheses, Hypothesis, fetch_choices
from clefkit.nn.generation.step import Step, VocabularyInfo

Guide: TypeAlias = Callable[[Tensor, Tensor], Tensor]
"""`guide(images, captions)` returns a term to add to each partial caption's score, from its image's
index in the batch and its tokens. A term covers the whole caption, so terms do not accumulate."""

_GUIDED_SHORTLIST = 50
"""A guide scores this many of each beam's likeliest next tokens."""


@torch.no_grad()
def beam_search(
    step: Step,
    batch_size: int,
    vocabulary: VocabularyInfo,
    options: DecodingOptions,
    guide: Guide | None = None,
) -> list[list[Hypothesis]]:
    """Return up to `beams` captions for each image, best first. Each that ends narrows the beam.

    `top_k`, `top_p` and `temperature` are for `sample`, and have no effect here.
    """
    shortlist = min(max(options.beams, _GUIDED_SHORTLIST if guide else 1), len(vocabulary.banned))
    beams = Hypotheses([1] * batch_size, vocabulary, options)
    while len(beams.images):
        log_probs, tokens = fetch_choices(*beams.next_log_probs(step).topk(shortlist))
        parents = torch.arange(len(beams.images)).repeat_interleave(shortlist)
        images = beams.images[parents]
        guidance = torch.zeros(len(tokens))
        if guide:
            guidance = guide(images, torch.cat([beams.tokens[parents], tokens[:, None]], dim=1))
        widths = torch.tensor([options.beams - len(captions) for captions in beams.finished])
        kept = _best_per_image(images, beams.scores(parents, log_probs) + guidance, widths)
        beams.extend(parents[kept], tokens[kept], log_probs[kept], guidance[kept])
    return beams.ranked()


def _best_per_image(images: Tensor, scores: Tensor, widths: Tensor) -> Tensor:
    """Return the indices of each image's best finite scores, at most `widths[image]` of them."""
    order = scores.argsort(descending=True, stable=True)
    order = order[images[order].argsort(stable=True)]
    grouped = images[order]
    ranks = torch.arange(len(order)) - torch.searchsorted(grouped, grouped)
    return order[(ranks < widths[grouped]) & scores[order].isfinite()]
