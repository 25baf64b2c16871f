"""Batched top-k and nucleus sampling, with a seed for each caption."""

import random
from collections.abc import Sequence

import torch
from torch import Tensor

from clefkit.api import DecodingOptions, ImageFile
from clefkit.nn.generation.hypotheses import Hypotheses, Hypothesis, fetch_choices
from clefkit.nn.generation.step import Step, VocabularyInfo


@torch.no_grad()
def sample(
    step: Step, seeds: Sequence[Sequence[int]], vocabulary: VocabularyInfo, options: DecodingOptions
) -> list[list[Hypothesis]]:
    """Draw a caption for each seed in `seeds[image]`. Each image's likeliest comes first.

    Without `top_k` and `top_p`, it draws from the whole distribution. `beams` has no effect.
    """
    samples = Hypotheses([len(own) for own in seeds], vocabulary, options)
    device = vocabulary.banned.device
    rngs = [torch.Generator(device).manual_seed(seed) for own in seeds for seed in own]
    while rngs:
        log_probs = samples.next_log_probs(step)
        # The Gumbel-max trick: unlike a point on the cumulative sum, the token that it picks is
        # robust to the rounding that differs from batch to batch.
        uniform = [torch.rand(log_probs.shape[1], generator=rng, device=device) for rng in rngs]
        noise = -torch.stack(uniform).clamp(min=1e-20).log().neg().log()
        tokens = (_truncated(log_probs / options.temperature, options) + noise).argmax(dim=1)
        chosen, tokens = fetch_choices(log_probs.gather(1, tokens[:, None]), tokens)
        samples.extend(torch.arange(len(tokens)), tokens, chosen)
        rngs = [rngs[row] for row in samples.parents.tolist()]
    return samples.ranked()


def sample_seeds(image: ImageFile, seed: int, count: int) -> list[int]:
    """Return `count` seeds from the pixels, so that a sample depends on no other image."""
    rng = random.Random(f"{seed}:{image.original_digest}")
    return [rng.getrandbits(63) for _ in range(count)]


def _truncated(logits: Tensor, options: DecodingOptions) -> Tensor:
    """Ban all but the top k tokens, and then all but the nucleus."""
    if options.top_k is not None:
        lowest = logits.topk(min(options.top_k, logits.shape[1])).values[:, -1:]
        logits = logits.masked_fill(logits < lowest, -torch.inf)
    if options.top_p is not None and options.top_p < 1:
        ranked = logits.sort(dim=1, descending=True).values
        last = (ranked.softmax(dim=1).cumsum(dim=1)[:, :-1] < options.top_p).sum(1, keepdim=True)
        logits = logits.masked_fill(logits < ranked.gather(1, last), -torch.inf)
    return logits
