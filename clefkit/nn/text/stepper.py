"""Runs a transformers decoder with cross-attention one token at a time, on a key-value cache.

An image's beams share one copy of its keys and values. transformers would keep a copy for each
beam, and move it whenever the beams are reordered. The attention function here is registered
through its `AttentionInterface`, and is plain SDPA outside `RowLayout.applied`.
"""

import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.func import functional_call
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

_NAME = "clefkit_sdpa"
# Their cross-attention has no position bias, and as many heads for keys as for queries.
_FAMILIES = ("bart", "bert", "gpt2", "roberta", "t5")
_sdpa = AttentionInterface()["sdpa"]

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
    """Return output weights, by name, that give the same softmax from small logits under autocast.

    GPT-2's logits lie around -50, where neighbouring values of bf16 are 0.25 apart.
    """
    device = model.device.type
    if not torch.is_autocast_enabled(device):
        return {}
    head = model.get_output_embeddings()
    name = next(name for name, module in model.named_modules() if module is head)
    centred = head.weight - head.weight.mean(dim=0)
    return {f"{name}.weight": centred.to(torch.get_autocast_dtype(device))}


def enable_sharing(model: Any) -> bool:
    """Have the model attend through this module, if it can. Say whether it does."""
    if model.config.model_type not in _FAMILIES:
        return False
    parts = [part for part in model.modules() if isinstance(part, PreTrainedModel)]
    for part in parts:
        if part.config._attn_implementation == "sdpa":
            part.set_attn_implementation(_NAME)
    return all(part.config._attn_implementation == _NAME for part in parts)


class RowLayout:
    """Arranges a decoder's rows by image, in a table that is as wide as the widest beam."""

    def __init__(self, images: Sequence[int], memory: Tensor, mask: Tensor | None) -> None:
        """Row `i` attends to `memory[images[i]]`, where `mask` (images x vectors) is true."""
        self._mask = None if mask is None else mask[:, None, None]
        counts: Counter[int] = Counter()
        columns = []
        for image in images:
            columns.append(counts[image])
            counts[image] += 1
        self._width = max(counts.values())
        cells = [image * self._width + at for image, at in zip(images, columns, strict=True)]
        rows = [0] * (len(memory) * self._width)  # An empty cell repeats a row, and is not read.
        for row, cell in enumerate(cells):
            rows[cell] = row
        self._indices = None
        if cells != list(range(len(rows))):
            self._indices = [torch.tensor(index, device=memory.device) for index in (rows, cells)]

    @contextmanager
    def applied(self) -> Iterator[None]:
        _current.layout = self
        try:
            yield
        finally:
            _current.layout = None

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """Map queries, rows x heads x tokens x channels, to rows x tokens x heads x channels."""
        if self._indices:
            query = query[self._indices[0]]
        table = query.unflatten(0, (len(key), self._width)).transpose(1, 2)
        on_cpu = key.device.type == "cpu"
        if on_cpu and key.dtype == torch.float32:
            # Treat beams as extra heads, which matches decoding each alone bit for bit.
            output = functional.scaled_dot_product_attention(
                table.flatten(1, 2), key, value, self._mask, scale=scale, enable_gqa=True
            )
        else:  # Treat beams as extra query tokens, which needs no grouped-query kernel.
            attend = _unfused if on_cpu else _fused
            output = attend(table.flatten(2, 3), key, value, self._mask, scale)
        output = output.reshape(*table.shape[:-1], -1).permute(0, 2, 3, 1, 4).flatten(0, 1)
        return output[self._indices[1]] if self._indices else output


def _fused(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None
) -> Tensor:
    return functional.scaled_dot_product_attention(query, key, value, mask, scale=scale)


def _unfused(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None
) -> Tensor:
    """Attend in plain steps. On a CPU, in half precision, that is several times as fast here."""
    scores = (query @ key.mT).float() * (query.shape[-1] ** -0.5 if scale is None else scale)
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf)
    return scores.softmax(dim=-1).to(value.dtype) @ value


class _Current(threading.local):
    layout: RowLayout | None = None


_current = _Current()


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **options: Any
) -> Any:
    if _current.layout is None or module.is_causal:
        return _sdpa(module, query, key, value, *args, **options)
    return _current.layout.attend(query, key, value, options.get("scaling")), None


AttentionInterface.register(_NAME, _attention)
AttentionMaskInterface.register(_NAME, AttentionMaskInterface()["sdpa"])
