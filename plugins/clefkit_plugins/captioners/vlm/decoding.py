"""Beam search and sampling for a vision-language model.

Each model family's own `generate` prepares the inputs, and then hands over to clefkit's loop.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from transformers import BatchFeature

from clefkit.api import ClefkitError, Context, ImageFile
from clefkit.nn import best_device, quiet_transformers
from clefkit_plugins.captioners.vlm import files
from clefkit_plugins.captioners.vlm.options import VlmOptions
from clefkit_plugins.captioners.vlm.prompt_format import PromptFormat
from clefkit_plugins.captioners.vlm.prompts import build_prompts, open_images
from clefkit_plugins.generation.beam_search import Guide, beam_search
from clefkit_plugins.generation.dmmcs import ConceptGuide, Lexicon
from clefkit_plugins.generation.hypotheses import Hypothesis
from clefkit_plugins.generation.options import DecodingOptions
from clefkit_plugins.generation.sampling import sample, sample_seeds
from clefkit_plugins.text.tokenization import CaptionTokenizer


def caption(
    options: VlmOptions, images: Sequence[ImageFile], folder: Path, context: Context
) -> Iterator[list[str]]:
    """Yield each image's candidates, best first."""
    processor = files.load_processor(folder / files.MODEL, tiles=options.tiles)
    is_chat = processor.chat_template is not None
    prompts = build_prompts(options, images, folder, context, is_chat=is_chat)
    adapter = folder / files.ADAPTER if options.finetune == "lora" else None
    generator = VlmGenerator(files.load_model(folder / files.MODEL, adapter=adapter), processor)
    tokenizer, end = CaptionTokenizer.load(folder / files.SPELLING), generator.format.end
    dmmcs = None
    if (tagger := options.guide) is not None:
        lexicon, weight = generator.lexicon(), options.guide_weight
        dmmcs = ConceptGuide(images, lexicon, folder, tagger, weight, options.revision, context)
    for batch in _batches(prompts, options.predict_batch, can_pad=generator.format.can_pad):
        pictures = open_images([images[at] for at in batch], options.max_side)
        seeds = [sample_seeds(images[at], options.seed, options.candidates) for at in batch]
        texts, guide = [prompts[at] for at in batch], dmmcs.for_batch(batch) if dmmcs else None
        for hypotheses in generator.generate(pictures, texts, options, seeds, guide):
            yield [
                tokenizer.decode(token for token in hypothesis.tokens if token != end)
                for hypothesis in hypotheses[: options.candidates]
            ]


class VlmGenerator:
    def __init__(self, model: Any, processor: Any) -> None:
        self._model = model.to(best_device()).eval()
        self.format = PromptFormat(processor, model)
        self._vocabulary = self.format.vocabulary_info().to(model.device)

    def lexicon(self) -> Lexicon:
        return Lexicon(
            encode=lambda text: self.format.encode(text)[0],
            embeddings=self._model.get_input_embeddings().weight[: self.format.vocab_size],
            is_word=self._vocabulary.is_word & ~self._vocabulary.banned,
        )

    def generate(
        self,
        images: Sequence[Image.Image],
        prompts: Sequence[str],
        options: DecodingOptions,
        seeds: Sequence[Sequence[int]] = (),
        guide: Guide | None = None,
    ) -> list[list[Hypothesis]]:
        def decode(
            model: Any,
            input_ids: Tensor,
            logits_processor: Any,
            stopping_criteria: Any,
            generation_config: Any,
            **state: Any,
        ) -> list[list[Hypothesis]]:
            step = _Stepper(model, input_ids, state, self.format)
            if options.samples:
                return sample(step, seeds, self._vocabulary, options)
            return beam_search(step, len(images), self._vocabulary, options, guide)

        with quiet_transformers():
            inputs = self.format.generation_inputs(images, prompts, options.max_tokens)
            try:
                found: list[list[Hypothesis]] = self._model.generate(
                    **BatchFeature(inputs).to(self._model.device, self._model.dtype),
                    custom_generate=decode,
                    max_new_tokens=options.max_tokens,
                    use_cache=True,
                )
            except torch.OutOfMemoryError as error:
                raise ClefkitError(
                    f"The device ran out of memory on {len(images)} images at a time. Lower "
                    "predict_batch, beams or candidates; the model will not be trained again."
                ) from error
        return found


class _Stepper:
    """A `Step` for decoding. An image and its prompt are encoded once, for all of its beams."""

    def __init__(
        self, model: Any, tokens: Tensor, state: dict[str, Any], prompt_format: PromptFormat
    ) -> None:
        self._model = model
        self._tokens = tokens
        self._state = state
        self._format = prompt_format
        self._prefilled = False

    def __call__(self, parents: Tensor, tokens: Tensor) -> Tensor:
        if not self._prefilled:
            self._prefilled = True
            logits = self._forward(is_first_iteration=True)
            self._reorder(parents)
            return logits[parents]
        self._reorder(parents)
        self._tokens = torch.cat([self._tokens, tokens[:, None]], dim=1)
        return self._forward(next_sequence_length=1)

    def _forward(self, **flags: int) -> Tensor:
        model, ends = self._model, self._format.ends
        inputs = model.prepare_inputs_for_generation(self._tokens, **flags, **self._state)
        outputs = model(**inputs, return_dict=True)
        self._state = model._update_model_kwargs_for_generation(
            outputs, self._state, is_encoder_decoder=model.config.is_encoder_decoder
        )
        logits: Tensor = outputs.logits[:, -1, : self._format.vocab_size].to(torch.float, copy=True)
        # A model may have several end tokens and the search has one, so pool their probability.
        end_logit = logits[:, ends].logsumexp(dim=1)
        logits[:, ends] = -torch.inf
        logits[:, self._format.end] = end_logit
        return logits

    def _reorder(self, rows: Tensor) -> None:
        count = len(self._tokens)
        if rows.tolist() == list(range(count)):
            return
        self._tokens = self._tokens[rows]
        for key, value in self._state.items():
            if hasattr(value, "reorder_cache"):
                value.reorder_cache(rows)
            elif key == "encoder_outputs":
                self._state[key] = type(value)(last_hidden_state=value.last_hidden_state[rows])
            elif isinstance(value, Tensor) and value.dim():
                # Qwen's position IDs have a leading axis for time, height and width.
                axis = -2 if key.endswith("position_ids") else 0
                if value.shape[axis] == count:
                    self._state[key] = value.index_select(axis, rows)


def _batches(prompts: Sequence[str], size: int, *, can_pad: bool) -> Iterator[list[int]]:
    """Yield batches of indices. Unless `can_pad`, only equal prompts share a batch."""
    for _, group in groupby(range(len(prompts)), key=lambda at: can_pad or prompts[at]):
        positions = list(group)
        yield from (positions[at : at + size] for at in range(0, len(positions), size))
