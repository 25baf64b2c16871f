"""Fits `vlm`: stores its hints, and fine-tunes it if asked."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from PIL import Image
from torch import Tensor, distributed, nn

from clefkit.api import ClefkitError, Context, Example, TrainingData, UsageError, brief_cause
from clefkit.nn import Batches, best_device, fetch_encoder, link_folder, quiet_transformers, train
from clefkit_plugins.captioners.vlm import files
from clefkit_plugins.captioners.vlm.decoding import VlmGenerator
from clefkit_plugins.captioners.vlm.loss import ReplyLoss, image_encoders
from clefkit_plugins.captioners.vlm.options import VlmOptions
from clefkit_plugins.captioners.vlm.prompt_format import PromptFormat
from clefkit_plugins.captioners.vlm.prompts import build_prompts, open_images, store_hints
from clefkit_plugins.generation.dmmcs import store_captions
from clefkit_plugins.generation.options import DecodingOptions
from clefkit_plugins.text.tokenization import CaptionTokenizer

_LORA_DROPOUT = 0.05
_BLANK_SIZE = (64, 64)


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
    if options.finetune != "none":
        _finetune(options, base, processor, data, folder, context)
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
        model, processor = files.load_model(folder), files.load_processor(folder)
        blank, trial = Image.new("RGB", _BLANK_SIZE), DecodingOptions(beams=2, max_tokens=2)
        try:
            VlmGenerator(model, processor).generate([blank], ["?"], trial)
        except Exception as error:  # Each model family fails with errors of its own.
            raise ClefkitError(
                f"vlm cannot write captions with this {model.config.model_type} model: "
                f"{brief_cause(error)}"
            ) from error

    return context.shared("vlm", {"name": name, "weights": weights}, fetch)


def _finetune(
    options: VlmOptions,
    base: Path,
    processor: Any,
    data: TrainingData,
    folder: Path,
    context: Context,
) -> None:
    model = files.load_model(base, to_train=options.finetune == "whole")
    prompt_format = PromptFormat(processor, model)
    train_set = VlmDataset(options, prompt_format, data.train, "train", folder, context)
    tune_set = VlmDataset(options, prompt_format, data.tune, "tune", folder, context)
    torch.manual_seed(options.seed)
    adapted = add_adapters(model, options.lora_rank) if options.finetune == "lora" else None
    if options.recompute:
        # transformers 5 has renamed this method.
        getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
    loss = ReplyLoss(model, fmean(map(len, train_set.replies)))
    with quiet_transformers():
        train_set.check_longest()
        tune_set.check_longest()
        _check_causal(loss, prompt_format)
        batches, tune = train_set.batches(), tune_set.batches()
        train(loss, train=batches, tune=tune, options=options, seed=options.seed, context=context)
    if adapted is not None:
        adapted.save_pretrained(folder / files.ADAPTER, save_embedding_layers=False)
    elif _is_main_process():
        files.save(model, processor, folder / files.MODEL)


def add_adapters(model: Any, rank: int) -> Any:
    """Freeze a model, and add LoRA to its linear layers outside the image encoder and LM head."""
    from peft import LoraConfig, get_peft_model

    frozen = {layer for part in image_encoders(model) for layer in part.modules()}
    vocab = model.config.get_text_config(decoder=True).vocab_size
    targets = [
        name
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear) and layer not in frozen and layer.out_features != vocab
    ]
    config = LoraConfig(
        r=rank, lora_alpha=2 * rank, lora_dropout=_LORA_DROPOUT, target_modules=targets
    )
    return get_peft_model(model, config)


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


@torch.no_grad()
def _check_causal(loss: ReplyLoss, prompt_format: PromptFormat) -> None:
    """A model that sees later tokens would learn to copy them, with a falling loss and no error."""
    blank = Image.new("RGB", _BLANK_SIZE)
    words, kind = prompt_format.encode("a b")[0], loss.model.config.model_type
    replies = [[word] * 4 + [prompt_format.end] for word in (words[0], words[-1])]
    loss.to(best_device()).eval()
    try:
        first, second = (
            loss.logits(**prompt_format.training_inputs([blank], ["?"], [reply]))[0, 0]
            for reply in replies
        )
    except (RuntimeError, ValueError, TypeError, IndexError, KeyError) as error:
        raise ClefkitError(f"vlm cannot train this {kind} model: {brief_cause(error)}") from error
    # In a mixture of experts, the routing of later tokens changes the rounding a little.
    tolerance = max(1e-4, 4 * torch.finfo(first.dtype).eps) * first.abs().max()
    if (first - second).abs().max() > tolerance:
        raise ClefkitError(f"vlm cannot train this {kind} model: it sees the caption in advance.")
