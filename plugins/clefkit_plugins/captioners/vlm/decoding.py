"""Runs clefkit's search on a vision-language model, which `generate` sets up in its own way."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from clefkit.api import ClefkitError, Context, ImageFile
from clefkit.nn import best_device, quiet_transformers
from clefkit_plugins.captioners.neural.model import sample_seeds
from clefkit_plugins.captioners.vlm import files as vlm_files
from clefkit_plugins.captioners.vlm.plugin import Vlm
from clefkit_plugins.captioners.vlm.prompt_format import PromptFormat
from clefkit_plugins.captioners.vlm.prompts import open_images, write_prompts
from clefkit_plugins.generation.dmmcs import ConceptGuide, Lexicon
from clefkit_plugins.generation.options import DecodingOptions
from clefkit_plugins.generation.search import Guide, Hypothesis, sample, search
from clefkit_plugins.text.tokenization import CaptionTokenizer


def caption(
    options: Vlm, images: Sequence[ImageFile], folder: Path, context: Context
) -> Iterator[list[str]]:
    """Yield each image's candidates, best first."""
    processor = vlm_files.load_processor(folder / vlm_files.MODEL, tiles=options.tiles)
    chats = processor.chat_template is not None
    prompts = write_prompts(options, images, folder, context, chats=chats)
    adapter = folder / vlm_files.ADAPTER if options.finetune == "lora" else None
    writer = Writer(vlm_files.load_model(folder / vlm_files.MODEL, adapter=adapter), processor)
    spelling = CaptionTokenizer.load(folder / vlm_files.SPELLING)
    guidance = None
    if options.guide is not None:
        guidance = ConceptGuide(
            images,
            writer.lexicon(),
            folder,
            options.guide,
            context,
            weight=options.guide_weight,
            revision=options.revision,
        )
    for batch in _batches(prompts, options.predict_batch, mixed=writer.dialect.pads_left):
        some = [images[at] for at in batch]
        seeds = [sample_seeds(image, options.seed, options.candidates) for image in some]
        pictures, own_prompts = open_images(some, options.max_side), [prompts[at] for at in batch]
        guide = guidance.towards(batch) if guidance else None
        for found in writer.write(pictures, own_prompts, options, seeds, guide):
            yield [
                spelling.decode(token for token in one.tokens if token != writer.dialect.end)
                for one in found[: options.candidates]
            ]


class Writer:
    def __init__(self, model: Any, processor: Any) -> None:
        self._model = model.to(best_device()).eval()
        self.dialect = PromptFormat(processor, model)
        self._symbols = self.dialect.symbols().to(model.device)

    def lexicon(self) -> Lexicon:
        return Lexicon(
            encode=lambda text: self.dialect.tokens(text)[0],
            vectors=self._model.get_input_embeddings().weight[: self.dialect.outputs],
            wordy=self._symbols.wordy & ~self._symbols.banned,
        )

    def write(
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
            step = _Stepper(model, input_ids, state, self.dialect)
            if options.samples:
                return sample(step, seeds, self._symbols, options)
            return search(step, len(images), self._symbols, options, guide)

        with quiet_transformers():
            inputs = self.dialect.questions(images, prompts, options.max_tokens)
            try:
                found: list[list[Hypothesis]] = self._model.generate(
                    **moved_to(self._model, inputs),
                    custom_generate=decode,
                    max_new_tokens=options.max_tokens,
                    use_cache=True,
                )
            except torch.OutOfMemoryError as error:
                raise ClefkitError(
                    f"The device ran out of memory on {len(images)} images at a time. Lower "
                    "predict_batch, beams or candidates; that trains nothing again."
                ) from error
        return found


def moved_to(model: Any, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    return {
        key: value.to(model.device, model.dtype if value.is_floating_point() else None)
        for key, value in inputs.items()
    }


class _Stepper:
    """A `Step` of the search. An image and its prompt are read once, for all of its beams."""

    def __init__(
        self, model: Any, tokens: Tensor, state: dict[str, Any], dialect: PromptFormat
    ) -> None:
        self._model = model
        self._tokens = tokens
        self._state = state
        self._dialect = dialect
        self._begun = False

    def __call__(self, parents: Tensor, tokens: Tensor) -> Tensor:
        if not self._begun:
            self._begun = True
            logits = self._advance(is_first_iteration=True)
            self._keep(parents)
            return logits[parents]
        self._keep(parents)
        self._tokens = torch.cat([self._tokens, tokens[:, None]], dim=1)
        return self._advance(next_sequence_length=1)

    def _advance(self, **place: int) -> Tensor:
        model, dialect = self._model, self._dialect
        inputs = model.prepare_inputs_for_generation(self._tokens, **place, **self._state)
        outputs = model(**inputs, return_dict=True)
        self._state = model._update_model_kwargs_for_generation(
            outputs, self._state, is_encoder_decoder=model.config.is_encoder_decoder
        )
        logits: Tensor = outputs.logits[:, -1, : dialect.outputs].to(torch.float32, copy=True)
        # A model may have several tokens that end a reply, and the search knows one.
        ending = logits[:, dialect.ends].logsumexp(dim=1)
        logits[:, dialect.ends] = -torch.inf
        logits[:, dialect.end] = ending
        return logits

    def _keep(self, rows: Tensor) -> None:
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
                # Qwen's positions have their axes of time, height and width first.
                axis = -2 if key.endswith("position_ids") else 0
                if value.shape[axis] == count:
                    self._state[key] = value.index_select(axis, rows)


def _batches(prompts: Sequence[str], size: int, *, mixed: bool) -> Iterator[list[int]]:
    """Cut positions into batches, which unless `mixed` have one prompt and so no padding."""
    for _, group in groupby(range(len(prompts)), key=lambda at: mixed or prompts[at]):
        positions = list(group)
        yield from (positions[at : at + size] for at in range(0, len(positions), size))
