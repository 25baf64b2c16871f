"""Fits `vlm`: stores its hints, and fine-tunes it if asked."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, distributed

from clefkit.api import ClefkitError, Context, Example, TrainingData, UsageError
from clefkit.nn import (
    Batches,
    choose_precision,
    fetch_encoder,
    link_folder,
    quiet_transformers,
    train,
)
from clefkit_plugins.captioners.vlm import files
from clefkit_plugins.captioners.vlm.adapters import add_adapters, is_quantised
from clefkit_plugins.captioners.vlm.checks import check_causal, check_generates
from clefkit_plugins.captioners.vlm.loss import ReplyLoss
from clefkit_plugins.captioners.vlm.options import VlmOptions
from clefkit_plugins.captioners.vlm.prompt_format import PromptFormat
from clefkit_plugins.captioners.vlm.prompts import build_prompts, open_images, store_hints
from clefkit_plugins.generation.dmmcs import store_captions
from clefkit_plugins.text.tokenization import CaptionTokenizer


def prepare(options: VlmOptions, context: Context) -> None:
    files.load_processor(_fetch(options, context), tiles=options.tiles)
    if options.neighbours:
        fetch_encoder(options.retriever(), context)


def fit(options: VlmOptions, data: TrainingData, folder: Path, context: Context) -> None:
    captioned = [example for example in data.train if example.caption.strip()]
    store_hints(options, captioned, folder, context)
    base = _fetch(options, context)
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
    elif processor.chat_template is None and (options.neighbours or options.concepts is not None):
        context.warn(
            "This is not a chat model, so it will continue the hints in its prompt rather than "
            "use them. Fine-tune it, or leave out neighbours and concepts."
        )


def _fetch(options: VlmOptions, context: Context) -> Path:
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
    adapted = add_adapters(model, options.lora_rank) if options.finetune == "lora" else None
    if options.recompute:
        _enable_checkpointing(model)
    loss = ReplyLoss(model, fmean(map(len, train_set.replies)))
    with quiet_transformers():
        train_set.check_longest()
        tune_set.check_longest()
        check_causal(loss, prompt_format)
        batches, tune = train_set.batches(), tune_set.batches()
        train(loss, train=batches, tune=tune, options=options, seed=options.seed, context=context)
    if adapted is not None:
        adapted.save_pretrained(folder / files.ADAPTER, save_embedding_layers=False)
        if is_quantised(model):
            context.note("  Quantised weights keep their adapters unmerged, so decoding is slower.")
    elif _is_main_process():
        files.save(model, processor, folder / files.MODEL)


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


class VlmDataset:
    """The captioned images of a split, each with its prompt and the reply to learn."""

    def __init__(
        self,
        options: VlmOptions,
        prompt_format: PromptFormat,
        examples: Sequence[Example],
        split: str,
        folder: Path,
        context: Context,
    ) -> None:
        self._options = options
        self._format = prompt_format
        self._images = [example for example in examples if example.caption.strip()]
        if not self._images:
            raise ClefkitError(f"No image of the {split} split has a caption to learn from.")
        if empty := len(examples) - len(self._images):
            context.warn(f"{empty:,} {split} images have an empty caption, and are left out.")
        encoded = [prompt_format.encode(example.caption) for example in self._images]
        if uncovered := sum(not covered for _, covered in encoded):
            context.warn(
                f"{uncovered:,} {split} captions have characters that the model's vocabulary "
                "lacks. The words that hold them are left out."
            )
        self.replies = [[*ids[: options.train_tokens], prompt_format.end] for ids, _ in encoded]
        self._prompts = build_prompts(
            options, self._images, folder, context, is_chat=prompt_format.is_chat, to_train=True
        )
        self._lengths = [
            len(prompt_format.encode(prompt)[0]) + len(reply)
            for prompt, reply in zip(self._prompts, self.replies, strict=True)
        ]

    def batches(self) -> Batches:
        return Batches(len(self._images), self._load, self._lengths)

    def check_longest(self) -> None:
        """Fail before training if the longest example does not fit in the model."""
        self._load([self._lengths.index(max(self._lengths))])

    def _load(self, positions: Sequence[int]) -> dict[str, Tensor]:
        return self._format.training_inputs(
            open_images([self._images[at] for at in positions], self._options.max_side),
            [self._prompts[at] for at in positions],
            [self.replies[at] for at in positions],
        )
