"""Beam search and sampling for a vision-language model.

Each model family's own `generate` prepares the inputs, and then hands over to clefkit's search.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any, Literal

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
    PromptOptions,
    VocabularyInfo,
    map_in_batches,
    quiet_transformers,
    search,
)
from clefkit_plugins.captioners.vlm.prompt_format import PromptFormat

_FIRST_BATCH = 8
_LARGEST_BATCH = 128  # SmolVLM's processor takes over 20 MB of the host's memory for each image.


class PromptedImages:
    """Images, each with its prompt. They are opened a batch at a time."""

    def __init__(
        self,
        options: PromptOptions,
        images: Sequence[ImageFile],
        processor: Any,
        folder: Path,
        context: Context,
        *,
        unseen: bool = False,
    ) -> None:
        self._options, self.images = options, images
        is_chat = processor.chat_template is not None
        self.prompts = options.prompts(images, folder, context, is_chat=is_chat, unseen=unseen)

    def load(self, positions: Sequence[int]) -> tuple[list[Image.Image], list[str]]:
        pictures = [self._options.picture(self.images[at]) for at in positions]
        return pictures, [self.prompts[at] for at in positions]


class VlmGenerator:
    """Writes captions with a model. `batch_size` is the option `predict_batch`."""

    def __init__(
        self, model: Any, processor: Any, batch_size: int | Literal["auto"] = "auto"
    ) -> None:
        self.model, self.processor, self._batch_size = model.eval(), processor, batch_size
        self.format = PromptFormat(processor, model)

    @cached_property
    def vocabulary(self) -> VocabularyInfo:
        return self.format.vocabulary_info().to(self.model.device)

    def lexicon(self) -> Lexicon:
        return Lexicon(
            encode=lambda text: self.format.encode(text)[0],
            embeddings=self.model.get_input_embeddings().weight[: self.format.vocab_size],
            is_word=self.vocabulary.is_word & ~self.vocabulary.banned,
        )

    def text(self, tokens: Sequence[int], tokenizer: CaptionTokenizer) -> str:
        return tokenizer.decode(token for token in tokens if token != self.format.end)

    def in_batches(
        self,
        inputs: PromptedImages,
        options: DecodingOptions,
        seeds: Sequence[Sequence[int]] = (),
        guide: ConceptGuide | None = None,
        positions: Sequence[int] | None = None,
    ) -> Iterator[list[Hypothesis]]:
        """Yield the captions of each image, or of those at `positions`."""

        def decode(batch: Sequence[int]) -> list[list[Hypothesis]]:
            own_seeds = [seeds[at] for at in batch] if seeds else []
            own_guide = guide.for_batch(batch) if guide else None
            return self.generate(*inputs.load(batch), options, own_seeds, own_guide)

        grow = self._batch_size == "auto"
        size = _FIRST_BATCH if self._batch_size == "auto" else self._batch_size
        positions = range(len(inputs.images)) if positions is None else positions
        # If the model cannot take padding, only equal prompts share a batch.
        for _, group in groupby(positions, lambda at: self.format.can_pad or inputs.prompts[at]):
            yield from map_in_batches(decode, [*group], size, grow=grow, limit=_LARGEST_BATCH)

    def generate(
        self,
        images: Sequence[Image.Image],
        prompts: Sequence[str],
        options: DecodingOptions,
        seeds: Sequence[Sequence[int]] = (),
        guide: Guide | None = None,
    ) -> list[list[Hypothesis]]:
        """Decode one batch. Return each image's captions, best first."""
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
        """Decode a batch that `PromptFormat.generation_inputs` has prepared."""

        def take_over(
            model: Any,
            input_ids: Tensor,
            logits_processor: Any,
            stopping_criteria: Any,
            generation_config: Any,
            **state: Any,
        ) -> list[list[Hypothesis]]:
            step = _Stepper(model, input_ids, state, self.format)
            try:
                return search(step, len(input_ids), self.vocabulary, options, seeds, guide)
            except NonFiniteLogitsError as error:
                raise NonFiniteLogitsError(
                    f"{error} Gemma overflows in fp16. To fit a model in fp32, add quantize=4bit."
                ) from error

        copied = {**inputs, "input_ids": inputs["input_ids"].clone()}  # BLIP edits them in place.
        with quiet_transformers():
            found: list[list[Hypothesis]] = self.model.generate(
                **BatchFeature(copied).to(self.model.device, self.model.dtype),
                custom_generate=take_over,
                max_new_tokens=options.max_tokens,
                use_cache=True,
            )
        return found


class _Stepper:
    """Runs the model one token at a time. An image and its prompt are encoded once, for all beams.

    `state` holds the model's keyword arguments, as `generate` has prepared them.
    """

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
        self._append(tokens)
        return self._forward(next_sequence_length=1)

    def _forward(self, **flags: int) -> Tensor:
        model = self._model
        inputs = model.prepare_inputs_for_generation(self._tokens, **flags, **self._state)
        outputs = model(**inputs, return_dict=True)
        if "cache" in outputs:
            self._state["cache"] = outputs["cache"]
        return self._format.with_one_end(outputs.logits[:, -1])

    def _append(self, tokens: Tensor) -> None:
        """Add a token to each row, and its value to each input that has one for every token."""
        self._tokens = torch.cat([self._tokens, tokens[:, None]], dim=1)
        state, fills = self._state, self._format.reply_values()
        prefix = "decoder_" if self._model.config.is_encoder_decoder else ""
        for key, fill in fills.items():
            if fill is not None and (values := state.get(prefix + key)) is not None:
                state[prefix + key] = torch.cat([values, torch.full_like(values[:, -1:], fill)], 1)
        if (positions := state.get(key := f"{prefix}position_ids")) is not None:
            state[key] = torch.cat([positions, positions[..., -1:] + 1], dim=-1)
        if (mask := state.get("cross_attention_mask")) is not None:  # Llama 3.2 Vision has one.
            state["cross_attention_mask"] = torch.cat([mask, mask[:, -1:]], dim=1)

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
