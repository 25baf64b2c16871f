"""Trains a `Seq2Seq` model to turn each source into its reference caption."""

from collections.abc import Callable, Sequence
from statistics import fmean
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoModelForSeq2SeqLM

from clefkit.api import ClefkitError, Context, TrainingData, UsageError
from clefkit.nn import Batches, TextModel, choose_precision, fetch_text_model, train
from clefkit_plugins.seq2seq.model import Seq2Seq
from clefkit_plugins.seq2seq.noise import corrupt
from clefkit_plugins.seq2seq.options import Seq2SeqOptions, Source

Inputs: TypeAlias = Callable[[int, np.random.Generator], Sequence[int]]
"""Returns the source tokens of an example, given its position in `[*data.train, *data.tune]`."""


def prepare(options: Seq2SeqOptions, context: Context) -> None:
    """Fetch the model, and refuse options that it does not support."""
    model = Seq2Seq(options, _pretrained(options, context))
    if options.pretrain_epochs:
        _mask_id(model)


def initial_model(options: Seq2SeqOptions, captions: Sequence[str], context: Context) -> Seq2Seq:
    """Return the pretrained model, with its vocabulary adapted to these captions."""
    text = _pretrained(options, context)
    text.adapt_to(captions)
    return Seq2Seq(options, text)


def fit(
    options: Seq2SeqOptions, data: TrainingData, sources: Sequence[Source], context: Context
) -> Seq2Seq:
    model = initial_model(options, [example.caption for example in data.train], context)
    if options.pretrain_epochs:
        context.note("Training on noisy references.")
        _pretrain(model, data, context)
        context.note("Training on drafts.")
    tokens = model.tokenize(sources, context)
    _train(model, lambda position, _: tokens[position], data, options, context)
    return model


def _pretrain(model: Seq2Seq, data: TrainingData, context: Context) -> None:
    """Train to restore the captions from noise, which is drawn afresh in each epoch."""
    examples, mask = [*data.train, *data.tune], _mask_id(model)

    def noisy(position: int, rng: np.random.Generator) -> list[int]:
        return corrupt(examples[position].caption, model.tokenizer.encode, mask, rng)

    options = model.options.model_copy(update={"epochs": model.options.pretrain_epochs})
    _train(model, noisy, data, options, context)


class _Loss(nn.Module):
    """Cross-entropy per token. The divisor is the training set's mean length, not the batch's."""

    def __init__(
        self, model: Seq2Seq, inputs: Inputs, targets: list[list[int]], mean_length: float
    ) -> None:
        super().__init__()
        self.rewriter = model  # Checkpoints store the weights under this name.
        self._inputs, self._targets, self._mean_length = inputs, targets, mean_length

    def forward(self, positions: Tensor) -> Tensor:
        # The training loop seeds torch, so the noise repeats on resuming and in every tune pass.
        rng = np.random.default_rng(int(torch.randint(2**62, ())))
        pairs = [(self._inputs(at, rng), self._targets[at]) for at in positions.tolist()]
        return -self.rewriter.log_likelihood(*zip(*pairs, strict=True)).mean() / self._mean_length


def _train(
    model: Seq2Seq, inputs: Inputs, data: TrainingData, options: Seq2SeqOptions, context: Context
) -> None:
    tokenizer, limit = model.tokenizer, options.train_tokens
    examples, size = [*data.train, *data.tune], len(data.train)
    targets = [[*tokenizer.encode(one.caption)[:limit], tokenizer.end_id] for one in examples]

    def batches(split: str, positions: range) -> Batches:
        captioned = [at for at in positions if len(targets[at]) > 1]
        if not captioned:
            raise ClefkitError(f"No image of the {split} split has a caption to learn from.")
        return Batches(
            len(captioned),
            lambda chosen: {"positions": torch.tensor([captioned[at] for at in chosen])},
            lengths=[len(targets[at]) for at in captioned],
        )

    train_set, tune_set = batches("train", range(size)), batches("tune", range(size, len(examples)))
    loss = _Loss(model, inputs, targets, fmean(map(len, targets[:size])))
    choose_precision("model", loss, context)  # This lets `train` use bf16 on a CPU.
    train(loss, train=train_set, tune=tune_set, options=options, seed=options.seed, context=context)


def _pretrained(options: Seq2SeqOptions, context: Context) -> TextModel:
    folder = fetch_text_model(AutoModelForSeq2SeqLM, options.model, options.weights, context)
    return TextModel.load(folder)


def _mask_id(model: Seq2Seq) -> int:
    if (mask := model.tokenizer.mask_id) is None:
        raise UsageError(f"'{model.options.model}' has no mask token: set pretrain_epochs=0.")
    return mask
