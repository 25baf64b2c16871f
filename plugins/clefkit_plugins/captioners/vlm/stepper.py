"""Runs a vision-language model one token at a time, for clefkit's beam search and sampling."""

from typing import Any

import torch
from torch import Tensor

from clefkit_plugins.captioners.vlm.prompt_format import PromptFormat


class Stepper:
    """A `Step` for decoding. An image and its prompt are encoded once, for all of its beams.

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
