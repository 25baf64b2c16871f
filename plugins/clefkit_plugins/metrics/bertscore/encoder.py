"""A text encoder that gives each token a unit vector, as BERTScore compares them."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.functional import normalize
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModel, AutoTokenizer

from clefkit.api import ClefkitError, UnavailableError, UsageError, brief_cause
from clefkit.nn import best_device, quiet_transformers

Tokens = tuple[int, ...]

# The organisers cut nothing for DeBERTa, but attention needs memory by the square of the length.
_LONGEST_TEXT = 4096
_TEXTS_TOKENIZED_AT_ONCE = 1024
# Tokens in a batch, and how many may be padding: about what starting another batch would cost.
_CPU_BUDGET = (1024, 48)
_GPU_BUDGET = (4096, 1024)


class TokenEncoder:
    """A transformers model in a folder, up to and including one layer, in fp32."""

    def __init__(self, folder: Path, layer: int) -> None:
        self.device = best_device()
        self.fingerprint = _fingerprint(folder, layer, self.device)
        """Changes whenever the same tokens could give other vectors."""
        with _loading(folder):
            self.model = _load_model(folder, layer).to(self.device).eval()
            self._tokenizer = _load_tokenizer(folder, self.model.config.vocab_size)
        self.limit: int = min(self._tokenizer.model_max_length, _positions(self.model))
        """The number of tokens at which a text is cut."""
        self.markers = {self._tokenizer.cls_token_id, self._tokenizer.sep_token_id} - {None}
        """The tokens that open and close every text."""
        self.empty: Tokens = tuple(self._tokenizer("")["input_ids"])
        """What a text without words becomes."""

    def tokenize(self, texts: Iterable[str]) -> list[Tokens]:
        # bert-score asks these two for a leading space, which transformers 5 no longer heeds.
        spaced = type(self._tokenizer).__name__ in ("RobertaTokenizer", "GPT2Tokenizer")
        prepared = [f" {text}" if spaced and text else text for text in map(str.strip, texts)]
        tokens: list[Tokens] = []
        for start in range(0, len(prepared), _TEXTS_TOKENIZED_AT_ONCE):
            some = prepared[start : start + _TEXTS_TOKENIZED_AT_ONCE]
            encoded = self._tokenizer(some, truncation=True, max_length=self.limit)
            tokens.extend(map(tuple, encoded["input_ids"]))
        return tokens

    def encode(
        self, texts: Iterable[Tokens], advance: Callable[[int], None] = lambda count: None
    ) -> dict[Tokens, Tensor]:
        """Return each distinct text's vectors (tokens x width), on the CPU.

        `advance` is told the number of texts in each finished batch.
        """
        budget = _CPU_BUDGET if self.device.type == "cpu" else _GPU_BUDGET
        vectors: dict[Tokens, Tensor] = {}
        for batch in batches(list(dict.fromkeys(texts)), *budget):
            vectors.update(zip(batch, self._encode_batch(batch), strict=True))
            advance(len(batch))
        return vectors

    @torch.inference_mode()
    def _encode_batch(self, batch: Sequence[Tokens]) -> list[Tensor]:
        padding = self._tokenizer.pad_token_id or 0
        ids = pad_sequence([torch.tensor(text) for text in batch], True, padding)
        mask = torch.arange(ids.shape[1]) < torch.tensor([[len(text)] for text in batch])
        with torch.autocast(self.device.type, enabled=False):
            output = self.model(ids.to(self.device), attention_mask=mask.long().to(self.device))
        rows = zip(output.last_hidden_state.cpu(), batch, strict=True)
        return [normalize(states[: len(text)], dim=1) for states, text in rows]


def batches(texts: Sequence[Tokens], size: int, most_padding: int) -> Iterator[list[Tokens]]:
    """Group texts of like length, up to `size` tokens with padding. A longer text goes alone."""
    batch: list[Tokens] = []
    used = 0
    for text in sorted(texts, key=len, reverse=True):
        padded = len(batch[0]) * (len(batch) + 1) if batch else 0
        if padded > min(size, used + len(text) + most_padding):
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
    model, report = AutoModel.from_pretrained(
        folder,
        config=config,
        dtype=torch.float32,
        weights_only=True,
        trust_remote_code=False,
        output_loading_info=True,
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


def _positions(model: Any) -> int:
    """Return how many tokens the model can take. DeBERTa's positions are relative: any number."""
    stated: int = getattr(model.config, "max_position_embeddings", 0)
    if stated <= 0 or not getattr(model.config, "position_biased_input", True):
        return _LONGEST_TEXT
    # RoBERTa counts positions from after its padding token.
    padding: int | None = getattr(getattr(model, "embeddings", None), "padding_idx", None)
    return min(_LONGEST_TEXT, stated if padding is None else stated - padding - 1)


def _fingerprint(folder: Path, layer: int, device: torch.device) -> str:
    """Go by the files' sizes and times, since hashing gigabytes would undo much of the saving."""
    files = [(path.name, path.stat()) for path in sorted(folder.glob("*")) if path.is_file()]
    stamps = [(name, one.st_size, one.st_mtime_ns, one.st_ctime_ns) for name, one in files]
    facts = (str(folder.resolve()), stamps, layer, device.type, transformers.__version__)
    return hashlib.sha256(repr(facts).encode()).hexdigest()


@contextmanager
def _loading(folder: Path) -> Iterator[None]:
    try:
        with quiet_transformers():
            yield
    except ClefkitError:
        raise
    except Exception as error:  # transformers, safetensors and torch raise many kinds.
        cause = brief_cause(error)
        raise UnavailableError(
            f"The model in {folder} could not be loaded ({cause}). Give model=FOLDER with a "
            "complete copy: its configuration, tokenizer and weights."
        ) from error
