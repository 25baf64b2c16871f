"""BERTScore's text encoder, which gives each token an embedding of unit length."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.functional import normalize
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModel, AutoTokenizer

from clefkit.api import UsageError
from clefkit.nn import best_device, from_pretrained, quiet_transformers
from clefkit_plugins.metrics.device import inference, move_to_device
from clefkit_plugins.metrics.model_files import fingerprint, loading

Tokens = tuple[int, ...]

# The organisers do not truncate for DeBERTa, but attention's memory is quadratic in the length.
_MAX_TOKENS = 4096
_TOKENIZER_BATCH = 1024
# The most tokens in a batch, and the most padding: about as much as another batch would cost.
_CPU_BUDGET = (1024, 48)
_GPU_BUDGET = (4096, 1024)


class TokenEncoder:
    """The transformers model in `folder`, up to and including `layer`, in fp32."""

    def __init__(self, folder: Path, layer: int) -> None:
        self.device = best_device()
        files = fingerprint(folder.glob("*"))
        self.fingerprint = f"{files} {layer} {self.device.type} {transformers.__version__}"
        """Changes whenever the same tokens could get other embeddings."""
        with loading(f"The model in {folder} could not be loaded"), quiet_transformers():
            self.model = _load_model(folder, layer)
            self._tokenizer = _load_tokenizer(folder, self.model.config.vocab_size)
        move_to_device(self.model)
        self.max_tokens: int = min(self._tokenizer.model_max_length, _max_positions(self.model))
        self.special_tokens = {self._tokenizer.cls_token_id, self._tokenizer.sep_token_id} - {None}
        self.empty: Tokens = tuple(self._tokenizer("")["input_ids"])
        """The tokens of an empty text."""

    def tokenize(self, texts: Iterable[str]) -> list[Tokens]:
        # bert-score asks these tokenizers for a leading space, but transformers 5 ignores that.
        spaced = type(self._tokenizer).__name__ in ("RobertaTokenizer", "GPT2Tokenizer")
        prepared = [f" {text}" if spaced and text else text for text in map(str.strip, texts)]
        tokens: list[Tokens] = []
        for start in range(0, len(prepared), _TOKENIZER_BATCH):
            batch = prepared[start : start + _TOKENIZER_BATCH]
            encoded = self._tokenizer(batch, truncation=True, max_length=self.max_tokens)
            tokens.extend(map(tuple, encoded["input_ids"]))
        return tokens

    def encode(self, texts: list[Tokens], advance: Callable[[int], None]) -> dict[Tokens, Tensor]:
        """Return each text's embeddings (tokens x width), on the CPU. `advance` counts texts."""
        budget = _CPU_BUDGET if self.device.type == "cpu" else _GPU_BUDGET
        vectors: dict[Tokens, Tensor] = {}
        for batch in batches(texts, *budget):
            vectors.update(zip(batch, self._encode_batch(batch), strict=True))
            advance(len(batch))
        return vectors

    @inference()
    def _encode_batch(self, batch: Sequence[Tokens]) -> list[Tensor]:
        padding = self._tokenizer.pad_token_id or 0
        ids = pad_sequence([torch.tensor(text) for text in batch], True, padding)
        mask = torch.arange(ids.shape[1]) < torch.tensor([[len(text)] for text in batch])
        output = self.model(ids.to(self.device), attention_mask=mask.long().to(self.device))
        rows = zip(output.last_hidden_state.float().cpu(), batch, strict=True)
        return [normalize(states[: len(text)], dim=1) for states, text in rows]


def batches(texts: Sequence[Tokens], size: int, max_padding: int) -> Iterator[list[Tokens]]:
    """Batch texts of similar length, up to `size` tokens with padding. Longer texts go alone."""
    batch: list[Tokens] = []
    used = 0
    for text in sorted(texts, key=len, reverse=True):
        padded = len(batch[0]) * (len(batch) + 1) if batch else 0
        if padded > min(size, used + len(text) + max_padding):
            yield batch
            batch, used = [], 0
        batch.append(text)
        used += len(text)
    if batch:
        yield batch


def _load_model(folder: Path, layer: int) -> Any:
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if config.is_encoder_decoder:
        raise UsageError(
            f"BERTScore takes an encoder such as BERT, RoBERTa or DeBERTa, not {config.model_type}."
        )
    if layer > config.num_hidden_layers:
        raise UsageError(
            f"The model in {folder} has {config.num_hidden_layers} layers, so it has no layer "
            f"{layer}. Give a lower one as layer=N."
        )
    config.num_hidden_layers = layer  # The layers above are neither built nor run.
    model, report = from_pretrained(
        AutoModel,
        folder,
        config=config,
        dtype=torch.float32,
        weights_only=True,
        ignore_mismatched_sizes=True,  # Refused below, with a message that names one.
    )
    # The pooler's output is never used, and many checkpoints have none.
    missing = [key for key in report["missing_keys"] if "pooler" not in key]
    if wrong := missing + [key for key, *_ in report["mismatched_keys"]]:
        raise ValueError(f"{len(wrong)} tensors are missing or misshapen, such as {min(wrong)}")
    return model


def _load_tokenizer(folder: Path, vocabulary_size: int) -> Any:
    tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    # Without its files, transformers makes a tokenizer that knows only the special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ValueError("it has no tokenizer files")
    if tokenizer.vocab_size > vocabulary_size:
        raise ValueError("its tokenizer has more tokens than the model")
    return tokenizer


def _max_positions(model: Any) -> int:
    """Return how many tokens the model takes. Relative positions, as in DeBERTa, set no limit."""
    stated: int = getattr(model.config, "max_position_embeddings", 0)
    if stated <= 0 or not getattr(model.config, "position_biased_input", True):
        return _MAX_TOKENS
    # RoBERTa counts positions from after its padding token.
    padding: int | None = getattr(getattr(model, "embeddings", None), "padding_idx", None)
    return min(_MAX_TOKENS, stated if padding is None else stated - padding - 1)
