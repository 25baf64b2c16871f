"""What the metrics share that run a user's choice of text model from transformers."""

from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import AutoTokenizer

from clefkit.nn import metric_dtype

# The organisers do not truncate for DeBERTa, but attention's memory is quadratic in the length.
_MAX_TOKENS = 4096


def let_deberta_autocast(model: Any) -> None:
    """Give the bias of DeBERTa's queries the dtype of each pass.

    In fp32 it makes the queries fp32. The model then masks its half-precision scores with fp32's
    lowest number, and fails (transformers issue 35332).
    """

    def cast(bias: Tensor, attention: Any, _: object) -> None:
        attention.q_bias.data = bias.to(metric_dtype())

    for attention in model.modules() if model.config.model_type == "deberta" else ():
        if hasattr(attention, "q_bias"):
            attention.register_forward_pre_hook(partial(cast, attention.q_bias.data))


def load_tokenizer(folder: Path, vocabulary_size: int) -> Any:
    tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    # Without its files, transformers makes a tokenizer that knows only the special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ValueError("it has no tokenizer files")
    if tokenizer.vocab_size > vocabulary_size:
        raise ValueError("its tokenizer has more tokens than the model")
    return tokenizer


def max_positions(model: Any) -> int:
    """Return how many tokens the model takes. Relative positions, as in DeBERTa, set no limit."""
    stated: int = getattr(model.config, "max_position_embeddings", 0)
    if stated <= 0 or not getattr(model.config, "position_biased_input", True):
        return _MAX_TOKENS
    # RoBERTa counts positions from after its padding token.
    padding: int | None = getattr(getattr(model, "embeddings", None), "padding_idx", None)
    return min(_MAX_TOKENS, stated if padding is None else stated - padding - 1)
