"""Beam search and sampling for a vision-language model.

Each model family's own `generate` prepares the inputs, and then hands over to clefkit's loop.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from transformers import BatchFeature

from clefkit.api import Context, DecodingOptions, ImageFile
from clefkit.nn import (
    CaptionTokenizer,
    ConceptGuide,
    Guide,
    Hypothesis,
    Lexicon,
    NonFiniteLogitsError,
    beam_search,
    choose_precision,
    map_in_batches,
    quiet_transformers,
    sample,
    sample_seeds,
)
from clefkit_plugins.captioners.vlm import files
from clefkit_plugins.captioners.vlm.adapters import apply_adapters
from clefkit_plugins.captioners.vlm.options import VlmOptions
from clefkit_plugins.captioners.vlm.prompt_format import PromptFormat
from clefkit_plugins.captioners.vlm.prompts import build_prompts, open_images
from clefkit_plugins.captioners.vlm.stepper import Stepper

_FIRST_BATCH = 8
_LARGEST_BATCH = 128  # SmolVLM's processor takes over 20 MB of the host's memory for each image.


def caption(
    options: VlmOptions, images: Sequence[ImageFile], folder: Path, context: Context
) -> Iterator[list[str]]:
    """Yield each image's candidates, best first."""
    dtype = choose_precision("model", folder / files.MODEL, context)
    processor, tokenizer = context.load_once("vlm text", lambda: _load_text(options, folder))
    # The prompts come first, as a backbone or a tagger may need the device to find their hints.
    is_chat = processor.chat_template is not None
    prompts = build_prompts(options, images, folder, context, is_chat=is_chat)
    generator = context.load_once(
        "vlm", lambda: VlmGenerator(_load_fitted(options, folder, dtype), processor)
    )
    dmmcs = None
    if (tagger := options.concepts) is not None:
        lexicon, weight = generator.lexicon(), options.concept_weight
        dmmcs = ConceptGuide(images, lexicon, folder, tagger, weight, options.revision, context)
    found = generate_in_batches(generator, options, images, prompts, dmmcs)
    for hypotheses in found:
        yield [generator.text(one.tokens, tokenizer) for one in hypotheses[: options.candidates]]


def generate_in_batches(
    generator: "VlmGenerator",
    options: VlmOptions,
    images: Sequence[ImageFile],
    prompts: Sequence[str],
    dmmcs: ConceptGuide | None = None,
) -> Iterator[list[Hypothesis]]:
    def decode(batch: Sequence[int]) -> list[list[Hypothesis]]:
        pictures = open_images([images[at] for at in batch], options.max_side)
        seeds = [sample_seeds(images[at], options.seed, options.candidates) for at in batch]
        texts, guide = [prompts[at] for at in batch], dmmcs.for_batch(batch) if dmmcs else None
        return generator.generate(pictures, texts, options, seeds, guide)

    grow = options.predict_batch == "auto"
    size = _FIRST_BATCH if options.predict_batch == "auto" else options.predict_batch
    # If the model cannot take padding, only equal prompts share a batch.
    for _, group in groupby(range(len(images)), lambda at: generator.format.can_pad or prompts[at]):
        yield from map_in_batches(decode, [*group], size, grow=grow, limit=_LARGEST_BATCH)


def _load_text(options: VlmOptions, folder: Path) -> tuple[Any, CaptionTokenizer]:
    processor = files.load_processor(folder / files.MODEL, tiles=options.tiles)
    return processor, CaptionTokenizer.load(folder / files.SPELLING)


def _load_fitted(options: VlmOptions, folder: Path, dtype: torch.dtype) -> Any:
    model = files.load_model(folder / files.MODEL, dtype, options.quantize)
    if options.finetune == "lora":
        return apply_adapters(model, folder / files.ADAPTER)
    return model


class VlmGenerator:
    def __init__(self, model: Any, processor: Any) -> None:
        self.model = model.eval()
        self.format = PromptFormat(processor, model)
        self.vocabulary = self.format.vocabulary_info().to(model.device)

    def lexicon(self) -> Lexicon:
        return Lexicon(
            encode=lambda text: self.format.encode(text)[0],
            embeddings=self.model.get_input_embeddings().weight[: self.format.vocab_size],
            is_word=self.vocabulary.is_word & ~self.vocabulary.banned,
        )

    def text(self, tokens: Sequence[int], tokenizer: CaptionTokenizer) -> str:
        return tokenizer.decode(token for token in tokens if token != self.format.end)

    def generate(
        self,
        images: Sequence[Image.Image],
        prompts: Sequence[str],
        options: DecodingOptions,
        seeds: Sequence[Sequence[int]] = (),
        guide: Guide | None = None,
    ) -> list[list[Hypothesis]]:
        with quiet_transformers():
            inputs = self.format.generation_inputs(images, prompts, options.max_tokens)
        return self.decode(inputs, options, seeds, guide)

    def decode(
        self,
        inputs: Mapping[str, Tensor],
        options: DecodingOptions,
        seeds: Sequence[Sequence[int]] = (),
        guide: Guide | None = None,
    ) -> list[list[Hypothesis]]:
        """`inputs` come from `PromptFormat.generation_inputs`."""

        def search(
            model: Any,
            input_ids: Tensor,
            logits_processor: Any,
            stopping_criteria: Any,
            generation_config: Any,
            **state: Any,
        ) -> list[list[Hypothesis]]:
            step = Stepper(model, input_ids, state, self.format)
            try:
                if options.samples:
                    return sample(step, seeds, self.vocabulary, options)
                return beam_search(step, len(input_ids), self.vocabulary, options, guide)
            except NonFiniteLogitsError as error:
                raise NonFiniteLogitsError(
                    f"{error} Gemma overflows in fp16. To fit a model in fp32, add quantize=4bit."
                ) from error

        copied = {**inputs, "input_ids": inputs["input_ids"].clone()}  # BLIP edits them in place.
        with quiet_transformers():
            found: list[list[Hypothesis]] = self.model.generate(
                **BatchFeature(copied).to(self.model.device, self.model.dtype),
                custom_generate=search,
                max_new_tokens=options.max_tokens,
                use_cache=True,
            )
        return found
