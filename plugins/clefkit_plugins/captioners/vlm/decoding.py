"""Beam search and sampling for a vision-language model.

Each model family's own `generate` prepares the inputs, and then hands over to clefkit's search.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any, Literal

import torch
from PIL import Image
from torch import Tensor
from transformers import BatchFeature

from clefkit.api import Context, DecodingOptions, ImageFile, Reading, read_reply
from clefkit.nn import (
    CaptionTokenizer,
    ConceptGuide,
    Guide,
    Hypothesis,
    Lexicon,
    NonFiniteLogitsError,
    PromptOptions,
    Step,
    VocabularyInfo,
    map_in_batches,
    quiet_transformers,
    search,
)
from clefkit_plugins.captioners.vlm.prompt_format import PromptFormat

_FIRST_BATCH = 8
_LARGEST_BATCH = 128  # SmolVLM's processor takes over 20 MB of the host's memory for each image.

_SURE = 0.5
"""The probability above which a model means to write a token."""


class _Marked(list[int]):
    """A reply's tokens. `marks` are the special tokens that the search kept the model from writing,
    each by the position of the token that came instead."""

    def __init__(self, tokens: Sequence[int], marks: dict[int, int]) -> None:
        super().__init__(tokens)
        self.marks = marks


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
        self,
        model: Any,
        processor: Any,
        batch_size: int | Literal["auto"] = "auto",
        *,
        verbatim: bool = False,
    ) -> None:
        self.model, self.processor, self._batch_size = model.eval(), processor, batch_size
        self.format = PromptFormat(processor, model, verbatim=verbatim)
        self._verbatim = verbatim

    @cached_property
    def vocabulary(self) -> VocabularyInfo:
        return self.format.vocabulary_info().to(self.model.device)

    def lexicon(self) -> Lexicon:
        return Lexicon(
            encode=lambda text: self.format.encode(text)[0],
            embeddings=self.model.get_input_embeddings().weight[: self.format.vocab_size],
            is_word=self.vocabulary.is_word & ~self.vocabulary.banned,
        )

    def read(self, tokens: Sequence[int], tokenizer: CaptionTokenizer) -> Reading:
        """Return the caption in a reply that `decode` found, or why there is none."""
        words = [token for token in tokens if token != self.format.end]
        if self._verbatim:
            return Reading(tokenizer.decode(words))
        cut_off = len(words) == len(tokens)
        reading = read_reply(tokenizer.decode(words, keep_lines=True), cut_off=cut_off)
        if isinstance(tokens, _Marked):
            # The model never saw those marks, so what follows one may still be thinking.
            pieces = [
                (self.format.symbol(tokens.marks[start]) if start in tokens.marks else "")
                + tokenizer.decode(words[start:end], keep_lines=True)
                for start, end in pairwise(sorted({0, *tokens.marks, len(tokens)}))
            ]
            meant = read_reply("".join(pieces), cut_off=cut_off)
            if "".join(meant.caption.split()) != "".join(reading.caption.split()):
                return Reading("", "unclear", thinks=True)
            return replace(reading, thinks=meant.thinks)
        return reading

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
            step = _MarkWatcher(_Stepper(model, input_ids, state, self.format), self.vocabulary)
            try:
                found = search(step, len(input_ids), self.vocabulary, options, seeds, guide)
            except NonFiniteLogitsError as error:
                raise NonFiniteLogitsError(
                    f"{error} Gemma overflows in fp16. To fit a model in fp32, add quantize=4bit."
                ) from error
            return step.marked(found) if self.format.is_chat else found

        copied = {**inputs, "input_ids": inputs["input_ids"].clone()}  # BLIP edits them in place.
        with quiet_transformers():
            found: list[list[Hypothesis]] = self.model.generate(
                **BatchFeature(copied).to(self.model.device, self.model.dtype),
                custom_generate=take_over,
                max_new_tokens=options.max_tokens,
                use_cache=True,
            )
        return found


class _MarkWatcher:
    """A `Step` that notes where the model means to write a special token, which the search bans.

    Thinking is often set apart by such tokens alone. Without them it would pass for the caption.
    """

    def __init__(self, step: Step, vocabulary: VocabularyInfo) -> None:
        self._step, self._vocabulary = step, vocabulary
        self._steps: list[Tensor] = []
        """For each step: its rows' parents, their last tokens, and their marks or else -1."""

    def __call__(self, parents: Tensor, tokens: Tensor) -> Tensor:
        logits = self._step(parents, tokens)
        highest, likeliest = logits.max(dim=1)
        is_mark = self._vocabulary.banned[likeliest] & (likeliest != self._vocabulary.end)
        is_sure = (highest - logits.logsumexp(dim=1)).exp() > _SURE
        self._steps.append(torch.stack([parents, tokens, likeliest.where(is_mark & is_sure, -1)]))
        return logits

    def marked(self, found: list[list[Hypothesis]]) -> list[list[Hypothesis]]:
        """Return each image's captions, with the marks that the model meant on their tokens."""
        record = torch.cat(self._steps, dim=1).cpu()  # One transfer, so no step waits for it.
        if (record[2] < 0).all():
            return found
        meant: dict[tuple[int, ...], int] = {}
        rows: list[tuple[int, ...]] = []  # Each is an image, and then its tokens so far.
        for step in record.split([step.shape[1] for step in self._steps], dim=1):
            parents, tokens, marks = step.tolist()
            pairs = zip(parents, tokens, strict=True)
            rows = [(*rows[parent], token) if rows else (parent,) for parent, token in pairs]
            meant |= {row: mark for row, mark in zip(rows, marks, strict=True) if mark >= 0}

        def with_marks(image: int, caption: Hypothesis) -> Hypothesis:
            starts = ((image, *caption.tokens[:at]) for at in range(len(caption.tokens)))
            marks = {at: meant[row] for at, row in enumerate(starts) if row in meant}
            return caption._replace(tokens=_Marked(caption.tokens, marks)) if marks else caption

        return [[with_marks(image, one) for one in own] for image, own in enumerate(found)]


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
