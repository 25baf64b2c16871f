"""Trains, stores and decodes the network of a `TorchCaptioner`."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from clefkit.api import ClefkitError, Context, Example, ImageFile, TrainingData
from clefkit.nn.batching import map_in_batches
from clefkit.nn.captioner.checks import (
    check_decodable,
    check_output,
    check_trainable,
    warn_if_images_are_ignored,
)
from clefkit.nn.captioner.network import PADDING, CaptionerModel
from clefkit.nn.captioner.options import TorchCaptionerOptions
from clefkit.nn.device import best_device
from clefkit.nn.generation.beam_search import beam_search
from clefkit.nn.generation.sampling import sample, sample_seeds
from clefkit.nn.generation.word_vocabulary import WordVocabulary
from clefkit.nn.image_cache import pixel_loader
from clefkit.nn.images import load_pixels
from clefkit.nn.precision import autocast, choose_precision
from clefkit.nn.training.batches import Batches
from clefkit.nn.training.loop import train
from clefkit.nn.user_network import read_description

_ROWS_PER_BATCH = 32  # Beams or samples. On CUDA, batches grow from here.


def fit(
    captioner: TorchCaptionerOptions, data: TrainingData, folder: Path, context: Context
) -> None:
    examples = _captioned(data.train, "train", context)
    tune_examples = _captioned(data.tune, "tune", context)
    vocabulary = WordVocabulary().extended((one.caption for one in examples), captioner.min_count)
    if not vocabulary.info().is_word.any():
        raise ClefkitError(
            f"No word occurs {captioner.min_count} times in the training captions. Lower min_count."
        )
    model = CaptionerModel(captioner, vocabulary, fitted=None)
    check_output(model)
    check_decodable(model)
    check_trainable(model)
    model.record_statistics(context)
    offered = {name for name in ("encode", "decode", "stepper") if hasattr(model.network, name)}
    if offered == {"encode"}:
        context.warn(
            f"The network of '{captioner.name}' has `encode` but no `decode(features, tokens)`, "
            "so decoding encodes each image again for every token."
        )

    def check_again(history: Sequence[Mapping[str, float]]) -> None:
        if len(history) == 1:  # Weights that start at zero hide a fault until they have trained.
            check_decodable(model)

    batches = _batches(model, examples, context)
    model.mean_length = fmean(batches.lengths or ())
    choose_precision("model", model, context)  # This lets `train` use bf16 on a CPU.
    train(
        model,
        train=batches,
        tune=_batches(model, tune_examples, context),
        options=captioner,
        seed=captioner.seed,
        context=context,
        after_epoch=check_again,
    )
    warn_if_images_are_ignored(model, context)
    model.save(folder, vocabulary=vocabulary.tokens)


def caption(
    captioner: TorchCaptionerOptions, images: Sequence[ImageFile], folder: Path, context: Context
) -> Iterator[list[str]]:
    """Yield each image's candidates, best first."""
    model = context.load_once(str(folder), partial(_load, captioner, folder))
    dtype, device = choose_precision("model", model, context), model.mean.device
    vocabulary, count = model.vocabulary.info().to(device), captioner.candidates

    @torch.no_grad()
    def decode(batch: Sequence[ImageFile]) -> list[list[str]]:
        with autocast(dtype):  # One block for all steps, so that each weight is cast once.
            step = model.stepper(load_pixels(batch, captioner.image_size).to(device))
            if captioner.samples:
                seeds = [sample_seeds(image, captioner.seed, count) for image in batch]
                found = sample(step, seeds, vocabulary, captioner)
            else:
                found = beam_search(step, len(batch), vocabulary, captioner)
        return [[model.vocabulary.decode(one.tokens) for one in own[:count]] for own in found]

    rows_per_image = count if captioner.samples else captioner.beams
    return map_in_batches(decode, images, max(1, _ROWS_PER_BATCH // rows_per_image))


def _load(captioner: TorchCaptionerOptions, folder: Path) -> CaptionerModel:
    vocabulary = WordVocabulary(read_description(folder)["vocabulary"])
    model = CaptionerModel(captioner, vocabulary, folder)
    check_output(model)
    model.load_weights(folder)
    return model.to(best_device()).eval()


def _captioned(examples: Sequence[Example], split: str, context: Context) -> list[Example]:
    kept = [example for example in examples if example.caption.split()]
    if not kept:
        raise ClefkitError(f"No image of the {split} split has a caption.")
    if empty := len(examples) - len(kept):
        context.note(f"Leaving out the {split} images that have no caption: {empty:,}.")
    return kept


def _batches(model: CaptionerModel, examples: Sequence[Example], context: Context) -> Batches:
    vocabulary, limit = model.vocabulary, model.captioner.train_tokens
    targets = [[*vocabulary.encode(one.caption)[:limit], vocabulary.end] for one in examples]
    pixels = pixel_loader(examples, model.captioner.image_size, context)

    def load(batch: Sequence[int]) -> dict[str, Tensor]:
        rows = [torch.tensor(targets[at]) for at in batch]
        padded = pad_sequence(rows, batch_first=True, padding_value=PADDING)
        return {"pixels": pixels(batch), "targets": padded}

    return Batches(len(examples), load, lengths=[len(target) for target in targets])
