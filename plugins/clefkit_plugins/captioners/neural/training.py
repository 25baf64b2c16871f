"""Trains a neural captioner, either a new one or the model of a finished run (`init`)."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean

import torch

from clefkit.api import ClefkitError, Context, Evaluation, Example, Metric, TrainingData, UsageError
from clefkit.nn import Batches, autocast, choose_precision, fetch_encoder, map_over_processes, train
from clefkit_plugins.captioners.neural.encoder import CaptionEncoder, Loader, memory_shape
from clefkit_plugins.captioners.neural.losses import CaptionLoss
from clefkit_plugins.captioners.neural.model import (
    CaptionModel,
    decoder_class,
    padded,
    with_stored_design,
)
from clefkit_plugins.captioners.neural.options import CaptionerOptions
from clefkit_plugins.generation.dmmcs import store_captions
from clefkit_plugins.metrics.text import clean

Scorer = Callable[[Sequence[Example], Sequence[int], Sequence[str]], list[float | None]]
"""`score(examples, positions, captions)` scores a caption for each of the examples indexed."""


def prepare(options: CaptionerOptions, context: Context) -> None:
    for spec in filter(None, dict.fromkeys(_metric_specs(options))):
        if not (metric := _caption_metric(spec, context)).cheap:
            metric.judge(["a caption", "another"], context)  # This fetches the metric's model.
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
    stop_on, reward = _metric_specs(options)
    scorers = {spec: _scorer(spec, train_images, context) for spec in {stop_on, reward} if spec}

    if start:
        model = CaptionModel.load(options, start)
        model.decoder.adapt(captions)
    else:
        model = _new_model(options, train_images, captions, context)
    model.decoder.check_length("train_tokens", options.train_tokens)
    batches = _batches(model, train_images, captions, context)
    tune: Batches | Callable[[], float]
    if stop_on:
        # All processes cache the features together, before each decodes its own share.
        load = model.encoder.loader(tune_images, context)
        tune = partial(_greedy_score, model, tune_images, load, scorers[stop_on], context)
    else:
        tune = _batches(model, tune_images, tune_captions, context)

    histories: list[Sequence[Mapping[str, float]]] = [[]]
    reward_of = partial(scorers[reward], train_images) if reward else None
    choose_precision("model", model, context)  # This lets `train` use bf16 on a CPU.
    train(
        CaptionLoss(model, fmean(batches.lengths or ()), reward_of),
        train=batches,
        tune=tune,
        options=options,
        seed=options.seed,
        context=context,
        judge_start=reward is not None,
        after_epoch=histories.append,
    )
    scores = [epoch["tune_score"] for epoch in histories[-1] if "tune_score" in epoch]
    if reward and scores and scores[0] == max(scores):
        context.warn(
            f"No epoch of self-critical training beat {options.init} on tune, so that model is "
            "kept. Try another lr, or a cross_entropy_share."
        )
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
    run = options.init
    folders = [
        member.folder
        for member in (run.members if run else ())
        if isinstance(member.plugin, CaptionerOptions) and member.plugin.design == options.design
    ]
    if not folders:
        raise UsageError(f"init={run} cannot be used: that run has no model like '{options.name}'.")
    if len(folders) > 1:
        context.warn(f"init={run} has {len(folders)} such models, and its first is used.")
    stored = with_stored_design(options, folders[0])
    for key in options.design:
        given, kept = getattr(options, key), getattr(stored, key)
        if given not in (kept, type(options).model_fields[key].default):
            raise UsageError(
                f"{key}={given} cannot be used with init={run}, whose model has {key}={kept}."
            )
    context.record(weights=str(run))
    return folders[0]


def _captioned(
    examples: Sequence[Example], split: str, options: CaptionerOptions, context: Context
) -> tuple[list[Example], list[str]]:
    """Return the examples that have a caption, and their target texts."""
    kept, texts = [], []
    for example in examples:
        if words := (clean(example.caption) if options.clean_text else example.caption).split():
            kept.append(example)
            texts.append(" ".join(words))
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


def _metric_specs(options: CaptionerOptions) -> tuple[str | None, str | None]:
    """Return the SPECs of the metric that picks the best epoch, and of the reward."""
    reward = options.reward if options.loss == "scst" else None
    return reward if options.stop_on == "loss" else options.stop_on, reward


def _caption_metric(spec: str, context: Context) -> Metric:
    metric = context.metric(spec)
    if metric.task != "captions":
        raise UsageError(f"The metric '{metric.name}' scores concepts, not captions.")
    return metric


def _scorer(spec: str, corpus: Sequence[Example], context: Context) -> Scorer:
    measure = _caption_metric(spec, context).judge([one.caption for one in corpus], context)

    def score(
        examples: Sequence[Example], positions: Sequence[int], captions: Sequence[str]
    ) -> list[float | None]:
        chosen = [examples[position] for position in positions]
        ids, gold = [one.id for one in chosen], [one.caption for one in chosen]
        # Mixed precision would give other values than `clefkit score` does.
        with autocast(torch.float32):
            return list(measure(Evaluation(ids=ids, predicted=captions, gold=gold, images=chosen)))

    return score


def _greedy_score(
    model: CaptionModel, examples: Sequence[Example], load: Loader, score: Scorer, context: Context
) -> float:
    positions = range(len(examples))
    decode = partial(model.greedy_captions, load, context=context)
    # A metric may take statistics from all the captions of a call, so only decoding is shared out.
    captions = map_over_processes(decode, positions)
    values = [one for one in score(examples, positions, captions) if one is not None]
    return fmean(values) if values else 0.0
