"""The decoder of `encoder-decoder`: a language model made causal and given cross-attention."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from clefkit.api import Context, UsageError
from clefkit.nn import Step, Stepper, TextModel, VocabularyInfo, fetch_text_model
from clefkit_plugins.captioners.neural.decoder import Decoder
from clefkit_plugins.captioners.neural.options import TransformerOptions

_DECODER = "decoder"
_BRIDGE = "bridge.safetensors"


class TransformerDecoder(Decoder):
    def __init__(self, text: TextModel, shape: Sequence[int]) -> None:
        super().__init__()
        self._text_model = text
        self.model: Any = text.model
        channels, width = shape[1], self.model.config.hidden_size
        self.bridge = nn.Identity() if channels == width else nn.Linear(channels, width)

    @classmethod
    def prepare(cls, options: TransformerOptions, context: Context) -> None:
        text = TextModel.load(_fetch(options, context))
        # transformers accepts `add_cross_attention` for any model, and most then ignore the image.
        if not any("crossattention" in name for name, _ in text.model.named_modules()):
            raise UsageError(
                f"decoder={options.decoder} is a {text.model.config.model_type} model, which "
                "cannot be given cross-attention. Use one like GPT-2, BERT or RoBERTa."
            )
        decoder = cls(text, (1, 1))
        decoder.check_length("train_tokens", options.train_tokens)
        decoder.check_length("max_tokens", options.max_tokens)

    @classmethod
    def create(
        cls,
        options: TransformerOptions,
        shape: Sequence[int],
        captions: Sequence[str],
        context: Context,
    ) -> Self:
        text = TextModel.load(_fetch(options, context))
        text.adapt_to(captions)
        torch.manual_seed(options.seed)  # So the bridge is the same with or without a download.
        return cls(text, shape)

    @classmethod
    def load(cls, options: TransformerOptions, shape: Sequence[int], folder: Path) -> Self:
        decoder = cls(TextModel.load(folder / _DECODER), shape)
        decoder.bridge.load_state_dict(load_file(folder / _BRIDGE))
        return decoder

    def save(self, folder: Path) -> None:
        self._text_model.save(folder / _DECODER)
        save_file(self.bridge.cpu().state_dict(), folder / _BRIDGE)

    def adapt(self, captions: Sequence[str]) -> None:
        self._text_model.adapt_to(captions)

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

    def forward(self, memory: Tensor, tokens: Tensor) -> Tensor:
        logits: Tensor = self.model(
            input_ids=tokens, encoder_hidden_states=self.bridge(memory), use_cache=False
        ).logits
        return logits

    def stepper(self, memory: Tensor) -> Step:
        return Stepper(self.model, self.bridge(memory))


def _fetch(options: TransformerOptions, context: Context) -> Path:
    weights = options.decoder_source
    # Without these flags, BERT would attend to later tokens and not to the image.
    flags = {"is_decoder": True, "add_cross_attention": True}
    return fetch_text_model(AutoModelForCausalLM, options.decoder, weights, context, **flags)
