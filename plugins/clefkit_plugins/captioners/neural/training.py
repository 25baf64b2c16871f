"""Trains a neural captioner, either a new one or the model of a finished run (`init`)."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean

import torch

from clefkit.api import ClefkitError, Context, Example, TrainingData, UsageError, fetch_metrics
from clefkit.nn import (
    Batches,
    RewardLoss,
    Scorers,
    best_device,
    choose_precision,
    fetch_encoder,
    map_over_processes,
    store_captions,
    train,
    train_on_rewards,
)
from clefkit_plugins.captioners.neural.encoder import CaptionEncoder, memory_shape
from clefkit_plugins.captioners.neural.losses import CaptionLoss
from clefkit_plugins.captioners.neural.model import (
    CaptionModel,
    decoder_class,
    padded,
    target_text,
    with_stored_design,
)
from clefkit_plugins.captioners.neural.options import CaptionerOptions


def prepare(options: CaptionerOptions, context: Context) -> None:
    fetch_metrics(options.metrics(), context)
    if options.init is not None:
        _init_folder(options, context)
    else:
        config = options.encoder_config()
        memory_shape(config, fetch_encoder(options, context, to_train=not config.freeze))
        decoder_class(options).prepare(options, context)


def fit(options: CaptionerOptions, data: TrainingData, folder: Path, context: Context) -> None:
    torch.manual_seed(options.seed)
    start = None if options.init is None else _init_folder(options, context)
    options = with_stored_design(options, start) if start else options
    train_images, captions = _captioned(data.train, "train", options, context)
    tune_images, tune_captions = _captioned(data.tune, "tune", options, context)
    scorers = Scorers(options.metrics(), replace(data, train=train_images), context)

    if start:
        model = CaptionModel.load(options, start)
        model.decoder.adapt(captions)
    else:
        model = _new_model(options, train_images, captions, context)
    model.decoder.check_length("train_tokens", options.train_tokens)
    if options.sample_tokens:
        model.decoder.check_length("sample_tokens", options.sample_tokens)
    batches = _batches(model, train_images, captions, context)
    mean_length = fmean(batches.lengths or ())
    # All processes cache the features together, before each decodes its own share.
    decode = partial(model.greedy_captions, model.encoder.loader(tune_images, context))
    stop_on = options.rewards() if options.stop_on == "loss" else {options.stop_on: 1.0}

    def score() -> dict[str, float]:
        # A metric may take statistics from all the captions of a call, so only decoding is shared.
        greedy = map_over_processes(partial(decode, context=context), range(len(tune_images)))
        return scorers.on_tune(stop_on, tune_images, greedy)

    choose_precision("model", model, context)  # This lets `train` use bf16 on a CPU.
    if (supervised := options.supervised()).epochs:
        by_loss = options.stop_on == "loss"
        train(
            CaptionLoss(model, mean_length, None),
            train=batches,
            tune=_batches(model, tune_images, tune_captions, context) if by_loss else score,
            options=supervised,
            seed=options.seed,
            context=context,
        )
    if options.rewards():
        held = model.to(best_device()).decoder.parameters()
        reward = RewardLoss(options, options.train_tokens, held, scorers, train_images)
        loss = CaptionLoss(model, mean_length, reward)
        if options.loss == "grpo":
            # A batch of only long or only short references would pull every caption to that length.
            batches = replace(batches, lengths=None)
        train_on_rewards(loss, batches, score, options, options.seed, context)
    model.save(folder)
    store_captions(train_images, captions, folder)


def _new_model(
    options: CaptionerOptions, images: Sequence[Example], captions: Sequence[str], context: Context
) -> CaptionModel:
    config, backbone = options.encoder_config(), fetch_encoder(options, context)
    encoder = CaptionEncoder(config, backbone, memory_shape(config, backbone))
    decoder = decoder_class(options).create(options, encoder.shape, captions, context)
    if config.is_cacheable:
        encoder.standardise(images, context)
    elif config.freeze:
        context.note("With rotate or short_side, the frozen backbone runs in every epoch.")
    return CaptionModel(options, encoder, decoder)


def _init_folder(options: CaptionerOptions, context: Context) -> Path:
    """Return the folder of the fitted model that `init` names."""
    run, folders = options.init, [model.folder for model in options.init_models()]
    if not folders:
        raise UsageError(f"init={run} cannot be used: that run has no model like '{options.name}'.")
    if len(folders) > 1:
        context.warn(f"init={run} has {len(folders)} such models, and its first is used.")
    context.record(weights=str(run))
    return folders[0]


def _captioned(
    examples: Sequence[Example], split: str, options: CaptionerOptions, context: Context
) -> tuple[list[Example], list[str]]:
    """Return the examples that have a caption, and their target texts."""
    kept, texts = [], []
    for example in examples:
        if text := target_text(example.caption, options):
            kept.append(example)
            texts.append(text)
    if not kept:
        raise ClefkitError(f"No image of the {split} split has a caption.")
    if empty := len(examples) - len(kept):
        context.note(f"Leaving out the {split} images that have no caption: {empty:,}.")
    return kept, texts


def _batches(
    model: CaptionModel, images: Sequence[Example], captions: Sequence[str], context: Context
) -> Batches:
    limit, end = model.options.train_tokens, model.vocabulary.end
    targets = [[*model.decoder.encode(caption)[:limit], end] for caption in captions]
    load_images = model.encoder.loader(images, context)

    def load(batch: Sequence[int]) -> dict[str, torch.Tensor]:
        tokens = padded([targets[at] for at in batch])
        return {**load_images(batch), "targets": tokens, "positions": torch.tensor(batch)}

    return Batches(len(images), load, lengths=[len(target) for target in targets])
