"""Runs a transformers decoder with cross-attention one token at a time, on a key-value cache."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.func import functional_call

from clefkit.nn.text.cross_attention import RowLayout, enable_sharing

# Dropping finished images copies the keys of all others, so wait until this share is left.
_COMPACT_AT = 0.75


class Stepper:
    """A `Step` for one batch. `memory` is the encoder's output, and `mask` is false on its padding.

    A `prompt` replaces the tokens of the first call. Under autocast, each row's logits are shifted
    by a constant.
    """

    def __init__(
        self, model: Any, memory: Tensor, mask: Tensor | None = None, prompt: Sequence[int] = ()
    ) -> None:
        self._model, self._memory, self._mask, self._prompt = model, memory, mask, prompt
        self._shares = enable_sharing(model)
        self._head = _centred_head(model) if self._shares else {}
        self._cache: Any = None
        self._images = list(range(len(memory)))
        """For each row, its index in `memory`."""
        self._layout = RowLayout(self._images, memory, mask)

    @torch.no_grad()
    def __call__(self, parents: Tensor, tokens: Tensor) -> Tensor:
        tokens = tokens[:, None]
        if self._cache is None and self._prompt:
            tokens = tokens.new_tensor(self._prompt).expand(len(tokens), -1)
        self._reorder(parents)
        inputs = {"use_cache": True, "cache": self._cache}
        if self._model.config.is_encoder_decoder:
            inputs |= {"decoder_input_ids": tokens, "encoder_outputs": (self._memory,)}
            inputs["attention_mask"] = None if self._shares else self._mask
        else:
            inputs |= {"input_ids": tokens, "encoder_hidden_states": self._memory}
        with self._layout.applied() if self._shares else nullcontext():
            output = functional_call(self._model, self._head, (), inputs, tie_weights=False)
        self._cache = output["cache"]
        logits: Tensor = output.logits[:, -1]
        return logits

    def _reorder(self, parents: Tensor) -> None:
        rows = parents.tolist()
        if rows == list(range(len(self._images))):
            return
        if not self._shares:
            self._images = rows
            self._select_memory(parents)
            if self._cache is not None:
                self._cache.reorder_cache(parents)
            return
        if self._cache is not None:
            self._cache.self_attention_cache.reorder_cache(parents)
        if (images := [self._images[row] for row in rows]) != self._images:
            self._images = self._compacted(images)
            self._layout = RowLayout(self._images, self._memory, self._mask)

    def _compacted(self, images: list[int]) -> list[int]:
        """Drop the memory that no row needs, if that pays. Return each row's index in the rest."""
        needed = sorted(set(images))
        if len(needed) > _COMPACT_AT * len(self._memory):
            return images
        kept = torch.tensor(needed, device=self._memory.device)
        self._select_memory(kept)
        if self._cache is not None:
            self._cache.cross_attention_cache.reorder_cache(kept)
        index_of = {image: at for at, image in enumerate(needed)}
        return [index_of[image] for image in images]

    def _select_memory(self, indices: Tensor) -> None:
        self._memory = self._memory[indices]
        self._mask = None if self._mask is None else self._mask[indices]


@torch.no_grad()
def _centred_head(model: Any) -> dict[str, Tensor]:
    """Under autocast, return output weights, by name, that give the same softmax from small logits.

    GPT-2's logits lie around -50, where neighbouring values of bf16 are 0.25 apart.
    """
    device = model.device.type
    if not torch.is_autocast_enabled(device):
        return {}
    head = model.get_output_embeddings()
    name = next(name for name, module in model.named_modules() if module is head)
    centred = head.weight - head.weight.mean(dim=0)
    return {f"{name}.weight": centred.to(torch.get_autocast_dtype(device))}
