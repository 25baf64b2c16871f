"""Trains a `Rewriter` from each source to its reference caption."""

from collections.abc import Callable, Sequence
from statistics import fmean
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoModelForSeq2SeqLM

from clefkit.api import ClefkitError, Context, TrainingData, UsageError
from clefkit.nn import Batches, train
from clefkit_plugins.seq2seq.model import Rewriter
from clefkit_plugins.seq2seq.noise import corrupt
from clefkit_plugins.seq2seq.plugin import Rewriting, Source
from clefkit_plugins.text.models import TextModel, fetch_text_model

Reader: TypeAlias = Callable[[int, np.random.Generator], Sequence[int]]
"""Gives the tokens to read for the example at a position, where tune's follow train's."""


def prepare(options: Rewriting, context: Context) -> None:
    """Fetch the model, and refuse options that it cannot serve."""
    rewriter = Rewriter(options, _pretrained(options, context))
    if options.pretrain_epochs:
        _mask(rewriter)


def start(options: Rewriting, captions: Sequence[str], context: Context) -> Rewriter:
    """Return the pretrained model, able to spell these captions."""
    text = _pretrained(options, context)
    text.adapt_to(captions)
    return Rewriter(options, text)


def fit(
    options: Rewriting, data: TrainingData, sources: Sequence[Source], context: Context
) -> Rewriter:
    rewriter = start(options, [example.caption for example in data.train], context)
    if options.pretrain_epochs:
        context.note("Training on noisy references.")
        _pretrain(rewriter, data, context)
        context.note("Training on drafts.")
    tokens = rewriter.read(sources, context)
    _train(rewriter, lambda at, _: tokens[at], data, options, context)
    return rewriter


def _pretrain(rewriter: Rewriter, data: TrainingData, context: Context) -> None:
    """Train to restore the captions from noise, which is drawn afresh in each epoch."""
    examples, mask = [*data.train, *data.tune], _mask(rewriter)

    def noisy(at: int, chance: np.random.Generator) -> list[int]:
        return corrupt(examples[at].caption, rewriter.tokenizer.encode, mask, chance)

    options = rewriter.options.model_copy(update={"epochs": rewriter.options.pretrain_epochs})
    _train(rewriter, noisy, data, options, context)


class _Loss(nn.Module):
    """Cross-entropy for each token of a caption of mean length, whatever shares its batch."""

    def __init__(
        self, rewriter: Rewriter, read: Reader, targets: list[list[int]], mean_length: float
    ) -> None:
        super().__init__()
        self.rewriter = rewriter
        self._read, self._targets, self._mean_length = read, targets, mean_length

    def forward(self, positions: Tensor) -> Tensor:
        # The loop seeds torch, so a resumed run and each epoch's tune loss meet the same noise.
        chance = np.random.default_rng(int(torch.randint(2**62, ())))
        rows = [(self._read(at, chance), self._targets[at]) for at in positions.tolist()]
        return -self.rewriter.log_likelihood(*zip(*rows, strict=True)).mean() / self._mean_length


def _train(
    rewriter: Rewriter, read: Reader, data: TrainingData, options: Rewriting, context: Context
) -> None:
    tokenizer, most = rewriter.tokenizer, options.train_tokens
    examples, size = [*data.train, *data.tune], len(data.train)
    targets = [[*tokenizer.encode(one.caption)[:most], tokenizer.end_id] for one in examples]

    def batches(split: str, first: int, count: int) -> Batches:
        kept = [at for at in range(first, first + count) if len(targets[at]) > 1]
        if not kept:
            raise ClefkitError(f"No image of the {split} split has a caption to learn from.")
        return Batches(
            len(kept),
            lambda chosen: {"positions": torch.tensor([kept[at] for at in chosen])},
            lengths=[len(targets[at]) for at in kept],
        )

    lessons, checks = batches("train", 0, size), batches("tune", size, len(data.tune))
    loss = _Loss(rewriter, read, targets, fmean(map(len, targets[:size])))
    train(loss, train=lessons, tune=checks, options=options, seed=options.seed, context=context)


def _pretrained(options: Rewriting, context: Context) -> TextModel:
    folder = fetch_text_model(AutoModelForSeq2SeqLM, options.model, options.weights, context)
    return TextModel.load(folder)


def _mask(rewriter: Rewriter) -> int:
    if (mask := rewriter.tokenizer.mask_id) is None:
        raise UsageError(f"'{rewriter.options.model}' has no mask token: set pretrain_epochs=0.")
    return mask
