"""The decoder of `encoder-decoder`: a language model made causal and given cross-attention."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from clefkit.api import Context, UsageError, Weights
from clefkit.nn import Decoder, Step, Stepper, TextModel, VocabularyInfo, fetch_text_model

_DECODER = "decoder"
_BRIDGE = "bridge.safetensors"


class TransformerDecoder(Decoder):
    """A language model, and a linear bridge if the backbone has another width."""

    def __init__(self, text: TextModel, shape: Sequence[int]) -> None:
        super().__init__()
        self._text_model = text
        self.model: Any = text.model
        channels, width = shape[1], self.model.config.hidden_size
        self.bridge = nn.Identity() if channels == width else nn.Linear(channels, width)

    @classmethod
    def fetch(
        cls,
        name: str,
        weights: Weights,
        overrides: Mapping[str, Any],
        shape: Sequence[int],
        context: Context,
        seed: int = 0,
    ) -> Self:
        """Return the pretrained decoder. Refuse a model that would ignore the image."""
        folder = fetch_text_model(
            AutoModelForCausalLM,
            name,
            weights,
            context,
            weights_option="decoder_weights",
            **overrides,
        )
        text = TextModel.load(folder)
        # transformers accepts `add_cross_attention` for any model, and most have no such layer.
        if not any("crossattention" in layer for layer, _ in text.model.named_modules()):
            raise UsageError(
                f"decoder={name} is a {text.model.config.model_type} model, which "
                "cannot be given cross-attention. Use one like GPT-2, BERT or RoBERTa."
            )
        torch.manual_seed(seed)  # So the bridge is the same with or without a download.
        return cls(text, shape)

    @classmethod
    def load(cls, shape: Sequence[int], folder: Path) -> Self:
        decoder = cls(TextModel.load(folder / _DECODER), shape)
        decoder.bridge.load_state_dict(load_file(folder / _BRIDGE))
        return decoder

    def save(self, folder: Path) -> None:
        self._text_model.save(folder / _DECODER)
        save_file(self.bridge.cpu().state_dict(), folder / _BRIDGE)

    def adapted_to(self, captions: Sequence[str]) -> Self:
        self._text_model.adapt_to(captions)
        return self

    def check_length(self, option: str, tokens: int) -> None:
        # The start token takes one position, and RoBERTa reserves two.
        if tokens > (most := self.model.config.max_position_embeddings - 3):
            raise UsageError(f"{option}={tokens}, but the decoder can write {most} at most.")

    def vocabulary_info(self) -> VocabularyInfo:
        return self._text_model.vocabulary_info()

    def embeddings(self) -> Tensor:
        weight: Tensor = self.model.get_input_embeddings().weight
        return weight

    def encode(self, text: str) -> list[int]:
        return self._text_model.tokenizer.encode(text)

    def decode(self, tokens: Sequence[int]) -> str:
        return self._text_model.tokenizer.decode(tokens)

    def forward(self, features: Tensor, tokens: Tensor) -> Tensor:
        logits: Tensor = self.model(
            input_ids=tokens, encoder_hidden_states=self.bridge(features), use_cache=False
        ).logits
        return logits

    def stepper(self, features: Tensor) -> Step:
        return Stepper(self.model, self.bridge(features))
