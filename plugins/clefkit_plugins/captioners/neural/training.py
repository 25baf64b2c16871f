"""Fits a captioner, from the start or from a finished run."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean

import torch

from clefkit.api import ClefkitError, Context, Evaluation, Example, Metric, TrainingData, UsageError
from clefkit.nn import Batches, fetch_encoder, train
from clefkit_plugins.captioners.neural.encoder import CaptionEncoder, memory_shape
from clefkit_plugins.captioners.neural.losses import CaptionLoss
from clefkit_plugins.captioners.neural.model import CaptionModel, padded, with_stored_design
from clefkit_plugins.captioners.neural.plugins import TrainedCaptioner
from clefkit_plugins.generation.dmmcs import keep_captions
from clefkit_plugins.generation.options import DecodingOptions
from clefkit_plugins.metrics.text import clean

Judge = Callable[[Sequence[Example], Sequence[int], Sequence[str]], list[float | None]]


def prepare(options: TrainedCaptioner, context: Context) -> None:
    for spec in filter(None, dict.fromkeys(_metrics(options))):
        if not (metric := _caption_metric(spec, context)).cheap:
            metric.judge(["a caption", "another"], context)  # Fetches its model.
    if options.init is not None:
        _starting_folder(options, context)
    else:
        memory_shape(options.view(), fetch_encoder(options, context))
        options.decoder_class().prepare(options, context)


def fit(options: TrainedCaptioner, data: TrainingData, folder: Path, context: Context) -> None:
    torch.manual_seed(options.seed)
    start = None if options.init is None else _starting_folder(options, context)
    options = with_stored_design(options, start) if start else options
    learned, captions = _captioned(data.train, "train", options, context)
    held_out, held_out_captions = _captioned(data.tune, "tune", options, context)
    stop_on, reward = _metrics(options)
    judges = {spec: _judge(spec, learned, context) for spec in {stop_on, reward} if spec}

    if start:
        model = CaptionModel.load(options, start)
        model.decoder.adapt(captions)
    else:
        model = _new_model(options, learned, captions, context)
    model.decoder.check_length("train_tokens", options.train_tokens)
    batches = _batches(model, learned, captions, context)
    tune: Batches | Callable[[], float]
    if stop_on:
        tune = partial(_greedy_score, model, held_out, judges[stop_on], context)
    else:
        tune = _batches(model, held_out, held_out_captions, context)

    histories: list[Sequence[Mapping[str, float]]] = [[]]
    rewarding = partial(judges[reward], learned) if reward else None
    train(
        CaptionLoss(model, fmean(batches.lengths or ()), rewarding),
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
    keep_captions(learned, captions, folder)


def _new_model(
    options: TrainedCaptioner, images: Sequence[Example], captions: Sequence[str], context: Context
) -> CaptionModel:
    view, stored = options.view(), fetch_encoder(options, context)
    encoder = CaptionEncoder(view, stored, memory_shape(view, stored))
    decoder = options.decoder_class().create(options, encoder.shape, captions, context)
    if view.is_fixed:
        encoder.standardise(images, context)
    elif view.freeze:
        context.note("With rotate or short_side, the frozen backbone runs in every epoch.")
    return CaptionModel(options, encoder, decoder)


def _starting_folder(options: TrainedCaptioner, context: Context) -> Path:
    """Return the fitted model that `init` names."""
    run = options.init
    alike = [
        member.folder
        for member in (run.members if run else ())
        if isinstance(member.plugin, TrainedCaptioner) and member.plugin.design == options.design
    ]
    if not alike:
        raise UsageError(f"init={run} cannot be used: that run has no model like '{options.name}'.")
    if len(alike) > 1:
        context.warn(f"init={run} has {len(alike)} such models, and its first is used.")
    stored = with_stored_design(options, alike[0])
    for key in options.design:
        given, kept = getattr(options, key), getattr(stored, key)
        if given not in (kept, type(options).model_fields[key].default):
            raise UsageError(
                f"{key}={given} cannot be used with init={run}, whose model has {key}={kept}."
            )
    context.record(weights=str(run))
    return alike[0]


def _captioned(
    examples: Sequence[Example], split: str, options: TrainedCaptioner, context: Context
) -> tuple[list[Example], list[str]]:
    """Return the examples that have a caption, and the texts to learn."""
    texts = [clean(one.caption) if options.clean_text else one.caption for one in examples]
    kept = [(one, " ".join(text.split())) for one, text in zip(examples, texts, strict=True)]
    kept = [(one, text) for one, text in kept if text]
    if not kept:
        raise ClefkitError(f"No image of the {split} split has a caption.")
    if empty := len(examples) - len(kept):
        context.note(f"Leaving out the {split} images that have no caption: {empty:,}.")
    return [one for one, _ in kept], [text for _, text in kept]


def _batches(
    model: CaptionModel, images: Sequence[Example], captions: Sequence[str], context: Context
) -> Batches:
    limit, end = model.options.train_tokens, model.symbols.end
    targets = [[*model.decoder.encode(caption)[:limit], end] for caption in captions]
    load = model.encoder.loader(images, context)
    return Batches(
        len(images),
        lambda at: {
            **load(at),
            "targets": padded([targets[position] for position in at]),
            "positions": torch.tensor(at),
        },
        lengths=[len(target) for target in targets],
    )


def _metrics(options: TrainedCaptioner) -> tuple[str | None, str | None]:
    """Return the SPECs of the metric that picks the best epoch, and of the reward."""
    reward = options.reward if options.loss == "scst" else None
    return reward if options.stop_on == "loss" else options.stop_on, reward


def _caption_metric(spec: str, context: Context) -> Metric:
    metric = context.metric(spec)
    if metric.task != "captions":
        raise UsageError(f"The metric '{metric.name}' scores concepts, not captions.")
    return metric


def _judge(spec: str, corpus: Sequence[Example], context: Context) -> Judge:
    measure = _caption_metric(spec, context).judge([one.caption for one in corpus], context)

    def judge(
        examples: Sequence[Example], positions: Sequence[int], captions: Sequence[str]
    ) -> list[float | None]:
        chosen = [examples[position] for position in positions]
        ids, gold = [one.id for one in chosen], [one.caption for one in chosen]
        # Mixed precision would give other values than `clefkit score` does.
        with torch.autocast("cuda", enabled=False):
            return list(measure(Evaluation(ids=ids, predicted=captions, gold=gold, images=chosen)))

    return judge


def _greedy_score(
    model: CaptionModel, examples: Sequence[Example], judge: Judge, context: Context
) -> float:
    # The user's decoding options are not in the key of the fit, so they must not sway it.
    greedy = DecodingOptions(max_tokens=model.options.train_tokens)
    captions = [found[0] for found in model.write(examples, greedy, context)]
    values = [one for one in judge(examples, range(len(examples)), captions) if one is not None]
    return fmean(values) if values else 0.0
