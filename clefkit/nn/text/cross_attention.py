"""Cross-attention in which an image's beams share one copy of its keys and values.

transformers keeps a copy for each beam, and moves it whenever the beams are reordered. The function
here is registered through its `AttentionInterface`, and is plain SDPA outside `RowLayout.applied`.
"""

import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

_NAME = "clefkit_sdpa"
# Their cross-attention has no position bias, and as many heads for keys as for queries.
_FAMILIES = ("bart", "bert", "gpt2", "roberta", "t5")
_sdpa = AttentionInterface()["sdpa"]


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
            self._indices = [torch.tensor(one, device=memory.device) for one in (rows, cells)]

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
    """In half precision and on few queries, a CPU runs this several times as fast as `_fused`."""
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
