"""Fits `vlm`: stores its hints, and fine-tunes it if asked."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from PIL import Image
from torch import Tensor, distributed

from clefkit.api import ClefkitError, Context, Example, TrainingData, UsageError, brief_cause
from clefkit.nn import Batches, best_device, fetch_encoder, link_folder, quiet_transformers, train
from clefkit_plugins.captioners.vlm import files as vlm_files
from clefkit_plugins.captioners.vlm.decoding import Writer
from clefkit_plugins.captioners.vlm.loss import ReplyLoss, add_adapters
from clefkit_plugins.captioners.vlm.plugin import Vlm
from clefkit_plugins.captioners.vlm.prompt_format import PromptFormat
from clefkit_plugins.captioners.vlm.prompts import open_images, store_hints, write_prompts
from clefkit_plugins.generation.dmmcs import keep_captions
from clefkit_plugins.generation.options import DecodingOptions
from clefkit_plugins.text.tokenization import CaptionTokenizer

_TRIAL_SIDE = 64


def prepare(options: Vlm, context: Context) -> None:
    vlm_files.load_processor(_fetch(options, context), tiles=options.tiles)
    if options.neighbours:
        fetch_encoder(options.retriever(), context)


def fit(options: Vlm, data: TrainingData, folder: Path, context: Context) -> None:
    learned = [example for example in data.train if example.caption.strip()]
    store_hints(options, learned, folder, context)
    base = _fetch(options, context)
    processor = vlm_files.load_processor(base, tiles=options.tiles)
    (spelling := folder / vlm_files.SPELLING).mkdir()
    captions = [example.caption for example in learned]
    CaptionTokenizer.wrap(processor.tokenizer).adapted_to(captions).save(spelling)
    keep_captions(learned, captions, folder)
    if options.finetune != "whole" and _folder_is_kept():
        link_folder(base, folder / vlm_files.MODEL)
    if options.finetune != "none":
        _finetune(options, base, processor, data, folder, context)
    elif processor.chat_template is None and (options.neighbours or options.concepts is not None):
        context.warn(
            "This is not a chat model, so it will continue the hints in its prompt rather than "
            "use them. Fine-tune it, or leave out neighbours and concepts."
        )


def _fetch(options: Vlm, context: Context) -> Path:
    name, weights = options.model, options.weights
    if not isinstance(weights, Path) and Path(name).is_dir():
        raise UsageError(f"Give the local model {name} as weights={name}, not by name.")

    def fetch(folder: Path, step: Context) -> None:
        vlm_files.download(name, weights, folder, step)
        model, processor = vlm_files.load_model(folder), vlm_files.load_processor(folder)
        blank = Image.new("RGB", (_TRIAL_SIDE, _TRIAL_SIDE))
        try:
            Writer(model, processor).write([blank], ["?"], DecodingOptions(beams=2, max_tokens=2))
        except Exception as error:  # A hundred families of models fail in as many ways.
            raise ClefkitError(
                f"vlm cannot write captions with this {model.config.model_type} model: "
                f"{brief_cause(error)}"
            ) from error

    return context.shared("vlm", {"name": name, "weights": weights}, fetch)


def _finetune(
    options: Vlm, base: Path, processor: Any, data: TrainingData, folder: Path, context: Context
) -> None:
    model = vlm_files.load_model(base, to_train=options.finetune == "whole")
    dialect = PromptFormat(processor, model)
    learned = _Lessons(options, dialect, data.train, "train", folder, context)
    held_out = _Lessons(options, dialect, data.tune, "tune", folder, context)
    torch.manual_seed(options.seed)
    adapted = add_adapters(model, options.lora_rank) if options.finetune == "lora" else None
    if options.recompute:
        # transformers 5 has renamed it.
        getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
    loss = ReplyLoss(model, fmean(map(len, learned.replies)))
    with quiet_transformers():
        for lessons in (learned, held_out):
            lessons.load_longest()
        _refuse_a_model_that_sees_ahead(loss, dialect)
        train(
            loss,
            train=learned.batches(),
            tune=held_out.batches(),
            options=options,
            seed=options.seed,
            context=context,
        )
    if adapted is not None:
        adapted.save_pretrained(folder / vlm_files.ADAPTER, save_embedding_layers=False)
    elif _folder_is_kept():
        vlm_files.save(model, processor, folder / vlm_files.MODEL)


def _folder_is_kept() -> bool:
    """Only the first process's is, so the others need not fill a temporary disk."""
    return not (
        distributed.is_available() and distributed.is_initialized() and distributed.get_rank()
    )


class _Lessons:
    """The captioned images of a split, each with its prompt and the reply to learn."""

    def __init__(
        self,
        options: Vlm,
        dialect: PromptFormat,
        examples: Sequence[Example],
        split: str,
        folder: Path,
        context: Context,
    ) -> None:
        self._options = options
        self._dialect = dialect
        self._images = [example for example in examples if example.caption.strip()]
        if not self._images:
            raise ClefkitError(f"No image of the {split} split has a caption to learn from.")
        if empty := len(examples) - len(self._images):
            context.warn(f"{empty:,} {split} images have an empty caption, and are left out.")
        spelled = [dialect.tokens(example.caption) for example in self._images]
        if marred := sum(not whole for _, whole in spelled):
            context.warn(
                f"{marred:,} {split} captions have characters that the model's vocabulary lacks. "
                "The words that hold them are left out."
            )
        self.replies = [[*tokens[: options.train_tokens], dialect.end] for tokens, _ in spelled]
        self._prompts = write_prompts(
            options, self._images, folder, context, chats=dialect.chats, to_train=True
        )
        self._lengths = [
            len(dialect.tokens(prompt)[0]) + len(reply)
            for prompt, reply in zip(self._prompts, self.replies, strict=True)
        ]

    def batches(self) -> Batches:
        return Batches(len(self._images), self._load, self._lengths)

    def load_longest(self) -> None:
        """Find out now if one is too long for the model."""
        self._load([self._lengths.index(max(self._lengths))])

    def _load(self, positions: Sequence[int]) -> dict[str, Tensor]:
        return self._dialect.lessons(
            open_images([self._images[at] for at in positions], self._options.max_side),
            [self._prompts[at] for at in positions],
            [self.replies[at] for at in positions],
        )


@torch.no_grad()
def _refuse_a_model_that_sees_ahead(loss: ReplyLoss, dialect: PromptFormat) -> None:
    """Such a model would learn to copy, with a falling loss and no sign of a fault."""
    blank = Image.new("RGB", (_TRIAL_SIDE, _TRIAL_SIDE))
    words, kind = dialect.tokens("a b")[0], loss.model.config.model_type
    loss.to(best_device()).eval()
    try:
        first, second = (
            loss.logits(**dialect.lessons([blank], ["?"], [[word] * 4 + [dialect.end]]))[0, 0]
            for word in (words[0], words[-1])
        )
    except (RuntimeError, ValueError, TypeError, IndexError, KeyError) as error:
        raise ClefkitError(f"vlm cannot train this {kind} model: {brief_cause(error)}") from error
    # Experts that are routed by token change the rounding a little.
    rounding = max(1e-4, 4 * torch.finfo(first.dtype).eps) * first.abs().max()
    if (first - second).abs().max() > rounding:
        raise ClefkitError(f"vlm cannot train this {kind} model: it sees the caption in advance.")
