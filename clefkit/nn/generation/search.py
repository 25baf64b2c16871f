"""Batched beam search and sampling, over any model's `Step`. Greedy decoding is a beam of 1."""

import math
import random
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from clefkit.api import ClefkitError, DecodingOptions, ImageFile
from clefkit.nn.generation.step import Step, VocabularyInfo


class NonFiniteLogitsError(ClefkitError):
    """The model's output has overflowed, and a search would return garbage."""


class Hypothesis(NamedTuple):
    """A finished caption."""

    score: float
    """Its log-probability, after the penalties and any guidance."""
    tokens: list[int]
    """No start token. The last is the end token, unless the caption was cut at `max_tokens`."""


def fetch_choices(log_probs: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Copy the chosen tokens and their log-probabilities to the CPU, flat, in one transfer."""
    # fp32 holds every integer up to 2**24, which is far above any vocabulary's size.
    both = torch.stack([log_probs.flatten(), tokens.flatten().float()]).cpu()
    # One logit of NaN or infinity makes its whole row NaN, and NaN is chosen before any number.
    if both[0].isnan().any():
        raise NonFiniteLogitsError(
            "The model's logits are not finite. Some models overflow in fp16: use precision=bf16 "
            "if the device has it, or else precision=fp32. In those, the weights are damaged or "
            "training diverged."
        )
    return both[0], both[1].long()


class Hypotheses:
    """A batch's captions: the unfinished as rows of one length, and the `finished` by image."""

    def __init__(
        self, rows_per_image: Sequence[int], vocabulary: VocabularyInfo, options: DecodingOptions
    ) -> None:
        self._vocabulary = vocabulary
        self._options = options
        end = torch.tensor([vocabulary.end], device=vocabulary.banned.device)
        self._banned_or_end = torch.cat([vocabulary.banned.nonzero()[:, 0], end])
        images = [image for image, rows in enumerate(rows_per_image) for _ in range(rows)]
        self.images = self.parents = torch.tensor(images)
        self.tokens = self.images.new_empty(len(images), 0)
        self.totals = torch.zeros(len(images))
        self.finished: list[list[Hypothesis]] = [[] for _ in rows_per_image]

    def next_log_probs(self, step: Step) -> Tensor:
        """Return each row's next-token log-probabilities, after the penalties and bans.

        The penalties and bans never wait for the device, so they are queued while it runs the step.
        """
        vocabulary, options = self._vocabulary, self._options
        rows = torch.cat([self.parents[:, None], self.tokens], dim=1).to(vocabulary.banned.device)
        parents, tokens = rows[:, 0].contiguous(), rows[:, 1:]
        length = tokens.shape[1]
        last = tokens[:, -1] if length else tokens.new_full([len(tokens)], vocabulary.start)
        logits = step(parents, last)
        if logits.shape != (shape := (len(last), len(vocabulary.banned))):
            raise ClefkitError(
                f"The next-token logits must have the shape {shape}, which is rows x vocabulary "
                f"size, and not {tuple(logits.shape)}."
            )
        scores = logits.float().log_softmax(dim=1)
        if options.repetition_penalty != 1:
            scores.scatter_(1, tokens, scores.gather(1, tokens) * options.repetition_penalty)
        end_scores = scores[:, vocabulary.end].clone()
        scores.index_fill_(1, self._banned_or_end, -math.inf)
        if 0 < (size := options.no_repeat_ngram) <= length:
            ngrams = tokens.unfold(1, size, 1)
            same_prefix = (ngrams[..., :-1] == tokens[:, None, length - size + 1 :]).all(dim=2)
            # The other n-grams ban the end token again, which is settled below.
            scores.scatter_(1, ngrams[..., -1].where(same_prefix, vocabulary.end), -math.inf)
        has_word = vocabulary.is_word[tokens].any(dim=1)
        if length + 1 == options.max_tokens:
            scores.masked_fill_(~(has_word[:, None] | vocabulary.is_word), -math.inf)
        all_banned = scores.amax(dim=1).isinf()
        may_end = all_banned | has_word if length >= options.min_tokens else all_banned
        scores[:, vocabulary.end] = end_scores.where(may_end, -math.inf)
        return scores

    def scores(self, parents: Tensor, log_probs: Tensor) -> Tensor:
        """Return the length-normalised scores that these rows would have with one more token."""
        divisor: float = (self.tokens.shape[1] + 1) ** self._options.length_penalty
        return (self.totals[parents] + log_probs) / divisor

    def extend(
        self, parents: Tensor, tokens: Tensor, log_probs: Tensor, guidance: Tensor | float = 0.0
    ) -> None:
        """Append each token to its parent row, and move the captions that end to `finished`."""
        images, totals = self.images[parents], self.totals[parents] + log_probs
        captions = torch.cat([self.tokens[parents], tokens[:, None]], dim=1)
        ended = (tokens == self._vocabulary.end) | (captions.shape[1] == self._options.max_tokens)
        scores = self.scores(parents, log_probs) + guidance
        done = (values[ended].tolist() for values in (images, scores, captions))
        for image, score, caption in zip(*done, strict=True):
            self.finished[image].append(Hypothesis(score, caption))
        self.images, self.parents = images[~ended], parents[~ended]
        self.tokens, self.totals = captions[~ended], totals[~ended]

    def ranked(self) -> list[list[Hypothesis]]:
        return [sorted(captions, reverse=True) for captions in self.finished]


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


def search(
    step: Step,
    batch_size: int,
    vocabulary: VocabularyInfo,
    options: DecodingOptions,
    seeds: Sequence[Sequence[int]] = (),
    guide: Guide | None = None,
) -> list[list[Hypothesis]]:
    """Return each image's captions, best first: from `sample` if the options ask, else by beams."""
    if options.samples:
        return sample(step, seeds, vocabulary, options)
    return beam_search(step, batch_size, vocabulary, options, guide)
