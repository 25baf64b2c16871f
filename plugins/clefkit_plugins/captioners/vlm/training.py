"""Fits `vlm`: stores its hints, and fine-tunes it if asked."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import distributed

from clefkit.api import Context, DecodingOptions, TrainingData, UsageError, fetch_metrics
from clefkit.nn import (
    CaptionTokenizer,
    RewardLoss,
    Scorers,
    autocast,
    choose_precision,
    fetch_encoder,
    link_folder,
    map_over_processes,
    quiet_transformers,
    store_captions,
    train,
    train_on_rewards,
)
from clefkit_plugins.captioners.vlm import files
from clefkit_plugins.captioners.vlm.adapters import (
    add_adapters,
    apply_adapters,
    is_quantised,
    load_adapters,
)
from clefkit_plugins.captioners.vlm.checks import check_causal, check_generates
from clefkit_plugins.captioners.vlm.dataset import VlmDataset
from clefkit_plugins.captioners.vlm.decoding import VlmGenerator, generate_in_batches
from clefkit_plugins.captioners.vlm.init_model import init_folder, store_origin
from clefkit_plugins.captioners.vlm.layers import image_encoders
from clefkit_plugins.captioners.vlm.loss import ReplyLoss
from clefkit_plugins.captioners.vlm.options import VlmOptions
from clefkit_plugins.captioners.vlm.policy import VlmRewardLoss
from clefkit_plugins.captioners.vlm.prompt_format import PromptFormat
from clefkit_plugins.captioners.vlm.prompts import store_hints


def prepare(options: VlmOptions, context: Context) -> None:
    fetch_metrics(options.rewards(), context)
    processor = files.load_processor(_fetch(options, context), tiles=options.tiles)
    has_hints = options.neighbours or options.hints is not None
    if has_hints and options.finetune == "none" and processor.chat_template is None:
        raise UsageError(
            "This is not a chat model, so it would continue the hints in its prompt rather than "
            "use them. Add finetune=lora or whole, or leave out neighbours and hints."
        )
    if options.neighbours:
        fetch_encoder(options.retriever(), context)


def fit(options: VlmOptions, data: TrainingData, folder: Path, context: Context) -> None:
    captioned = [example for example in data.train if example.caption.strip()]
    store_hints(options, captioned, folder, context)
    base = _fetch(options, context)
    store_origin(options, folder)
    processor = files.load_processor(base, tiles=options.tiles)
    (spelling := folder / files.SPELLING).mkdir()
    captions = [example.caption for example in captioned]
    CaptionTokenizer.wrap(processor.tokenizer).adapted_to(captions).save(spelling)
    store_captions(captioned, captions, folder)
    if options.finetune != "whole" and _is_main_process():
        link_folder(base, folder / files.MODEL)
    dtype = choose_precision("model", base, context)
    model = files.load_model(base, dtype, options.quantize)
    check_generates(model, processor)
    if options.finetune == "whole" and dtype != torch.float32:
        # Small steps would be rounded away in 16 bits: `train` autocasts float32 weights instead.
        del model
        model = files.load_model(base, torch.float32)
    if options.finetune != "none":
        _finetune(options, model, processor, data, folder, context)


def _fetch(options: VlmOptions, context: Context) -> Path:
    if options.init:
        return init_folder(options, context) / files.MODEL
    name, weights = options.model, options.weights
    if not isinstance(weights, Path) and Path(name).is_dir():
        raise UsageError(f"Give the local model {name} as weights={name}, not by name.")

    def fetch(folder: Path, step: Context) -> None:
        files.download(name, weights, folder, step)

    return context.shared("vlm", {"name": name, "weights": weights}, fetch)


def _finetune(
    options: VlmOptions,
    model: Any,
    processor: Any,
    data: TrainingData,
    folder: Path,
    context: Context,
) -> None:
    prompt_format = PromptFormat(processor, model)
    train_set = VlmDataset(options, prompt_format, data.train, "train", folder, context)
    tune_set = VlmDataset(options, prompt_format, data.tune, "tune", folder, context)
    torch.manual_seed(options.seed)
    adapted = _make_trainable(options, model, context)
    if options.recompute:
        _enable_checkpointing(model)
    loss = ReplyLoss(model, train_set.mean_tokens)
    with quiet_transformers():
        train_set.check_longest()
        tune_set.check_longest()
        check_causal(loss, prompt_format)
        if (supervised := options.supervised()).epochs:
            batches, tune, seed = train_set.batches(), tune_set.batches(), options.seed
            train(loss, train=batches, tune=tune, options=supervised, seed=seed, context=context)
        if options.rewards():
            scorers = Scorers(options.rewards(), replace(data, train=train_set.images), context)
            generator = VlmGenerator(model, processor)
            _reinforce(options, generator, train_set, tune_set, scorers, folder, context)
    if adapted is not None:
        adapted.save_pretrained(folder / files.ADAPTER, save_embedding_layers=False)
        if is_quantised(model):
            context.note("  Quantised weights keep their adapters unmerged, so decoding is slower.")
    elif _is_main_process():
        files.save(model, processor, folder / files.MODEL)


def _make_trainable(options: VlmOptions, model: Any, context: Context) -> Any:
    """Return peft's wrapper of the model, or None if all its weights are to be trained."""
    stored = init_folder(options, context) / files.ADAPTER if options.init else None
    if not (stored and stored.is_dir()):
        return add_adapters(model, options.lora_rank) if options.finetune == "lora" else None
    if options.finetune == "lora":
        return load_adapters(model, stored, to_train=True)
    apply_adapters(model, stored).requires_grad_(True)
    return None


def _reinforce(
    options: VlmOptions,
    generator: VlmGenerator,
    train_set: VlmDataset,
    tune_set: VlmDataset,
    scorers: Scorers,
    folder: Path,
    context: Context,
) -> None:
    model, tokens = generator.model, options.train_tokens
    text = partial(generator.text, tokenizer=CaptionTokenizer.load(folder / files.SPELLING))
    dtype = choose_precision("model", model, context)
    # The user's decoding options are not in the fit's cache key, so must not affect the fit.
    greedy = options.model_copy(update=DecodingOptions(max_tokens=tokens).model_dump())

    def decode(positions: Sequence[int]) -> list[str]:
        images = [tune_set.images[at] for at in positions]
        prompts = [tune_set.prompts[at] for at in positions]
        with autocast(dtype):
            found = generate_in_batches(generator, greedy, images, prompts)
            return [text(best.tokens) for best, *_ in found]

    def score() -> dict[str, float]:
        captions = map_over_processes(decode, range(len(tune_set.images)))
        return scorers.on_tune(options.rewards(), tune_set.images, captions)

    in_encoder = {weight for encoder in image_encoders(model) for weight in encoder.parameters()}
    held = [weight for weight in model.parameters() if weight not in in_encoder]
    reward = RewardLoss(options, tokens, held, scorers, train_set.images)
    loss = VlmRewardLoss(generator, text, train_set.replies, train_set.mean_tokens, reward)
    if not generator.format.can_pad and len(set(train_set.prompts)) > 1:
        options = options.model_copy(update={"accumulate": options.batch_size})
    train_on_rewards(loss, train_set.prompt_batches(), score, options, options.seed, context)


def _enable_checkpointing(model: Any) -> None:
    if not model.supports_gradient_checkpointing:
        raise UsageError(f"This {model.config.model_type} model cannot take recompute=true.")
    # The reentrant kind fails under DistributedDataParallel, and needs gradients on its inputs.
    model.activation_checkpointing_enable({"use_reentrant": False})
    # That call turns those on anyway, and a frozen image encoder would then keep its activations.
    model.disable_input_require_grads()


def _is_main_process() -> bool:
    """Only this process's folder is kept, so the others need not write a copy of the model."""
    in_group = distributed.is_available() and distributed.is_initialized()
    return not in_group or distributed.get_rank() == 0
