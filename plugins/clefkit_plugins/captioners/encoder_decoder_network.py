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
        if not getattr(text.model.config, "pre_norm", False):  # X-MOD can normalise inputs instead.
            _start_as_pretrained(text.model)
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


@torch.no_grad()
def _start_as_pretrained(model: nn.Module) -> None:
    """Set new cross-attention so that a BERT style model computes what it did without it.

    Such a block ends in a LayerNorm of the whole residual stream. A new one would undo the scale
    and shift that the self-attention's has learned, in every layer, and with them the pre-training.
    So those move to the new LayerNorm, and the block starts by adding nothing.
    """
    modules: dict[str, Any] = dict(model.named_modules())
    for name, norm in modules.items():
        if name.endswith("crossattention.output.LayerNorm"):
            before = modules[name.replace("crossattention", "attention")]
            if _is_untrained(norm) and not _is_untrained(before):
                norm.load_state_dict(before.state_dict())
                before.reset_parameters()
                for weights in modules[name.replace("LayerNorm", "dense")].parameters():
                    weights.zero_()


def _is_untrained(norm: nn.LayerNorm) -> bool:
    return bool((norm.weight == 1).all() and (norm.bias == 0).all())
