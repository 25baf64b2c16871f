"""BLEURT-20 from the files of bleurt-pytorch: a RemBERT encoder and a linear rating."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from sentencepiece import SentencePieceProcessor
from torch import Tensor, nn
from transformers import RemBertConfig, RemBertModel

from clefkit.api import Reporter
from clefkit_plugins.metrics.text_pairs import (
    MAX_TOKENS,
    Pair,
    cut_longest_first,
    fill,
    read_weights,
    reading,
    score_pairs,
)

_SIZES = (
    "vocab_size",
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
    "intermediate_size",
    "max_position_embeddings",
    "type_vocab_size",
)


class _Network(nn.Module):
    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__()
        if settings.get("model_type") != "bleurt":
            raise ValueError("its model_type is not 'bleurt'")
        config = RemBertConfig(
            **{key: settings[key] for key in _SIZES},
            input_embedding_size=settings.get("embedding_size") or settings["hidden_size"],
            hidden_act=settings.get("hidden_act", "gelu"),
            layer_norm_eps=settings.get("layer_norm_eps", 1e-12),
            bos_token_id=None,
            eos_token_id=None,
            use_cache=False,
        )
        self.bleurt = RemBertModel(config)
        if not settings.get("embedding_size"):
            self.bleurt.encoder.add_module("embedding_hidden_mapping_in", nn.Identity())
        self.classifier = nn.Linear(config.hidden_size, 1)

    def forward(self, tokens: Tensor, mask: Tensor, types: Tensor) -> Tensor:
        output = self.bleurt(input_ids=tokens, attention_mask=mask, token_type_ids=types)
        ratings: Tensor = self.classifier(output.pooler_output)
        return ratings[:, 0]


class _Tokenizer:
    # SentencePiece itself, as upstream: transformers 5 would convert it to another library.
    def __init__(self, path: Path, vocabulary_size: int) -> None:
        self._pieces = SentencePieceProcessor()
        self._pieces.LoadFromSerializedProto(path.read_bytes())
        self._start, self._end = map(self._pieces.piece_to_id, ("[CLS]", "[SEP]"))
        if self._pieces.unk_id() in (self._start, self._end):
            raise ValueError("it lacks [CLS] or [SEP]")
        if self._pieces.get_piece_size() > vocabulary_size:
            raise ValueError("it has more pieces than the model")

    def pair(self, reference: str, candidate: str) -> Pair:
        first, second = cut_longest_first(
            self._pieces.encode(reference), self._pieces.encode(candidate), MAX_TOKENS - 3
        )
        return Pair((self._start, *first, self._end, *second, self._end), len(first) + 2)


class Rater:
    def __init__(self, folder: Path) -> None:
        with reading(path := folder / "config.json"):
            settings = json.loads(path.read_bytes())
            self._network = _Network(settings)
        with reading(path := folder / "spm.model"):
            self._tokenizer = _Tokenizer(path, settings["vocab_size"])
        safe = folder / "model.safetensors"
        with reading(path := safe if safe.is_file() else folder / "pytorch_model.bin"):
            fill(self._network, {_renamed(key): value for key, value in read_weights(path).items()})

    def rate(self, texts: Sequence[tuple[str, str]], reporter: Reporter) -> list[float]:
        """Rate each (reference, candidate)."""
        pairs = (self._tokenizer.pair(reference, candidate) for reference, candidate in texts)
        with reporter.progress("BLEURT", len(texts)) as advance:
            return list(score_pairs(self._network, pairs, 0, advance))


def _renamed(key: str) -> str:
    return key.replace(".embedding_projection.", ".embedding_hidden_mapping_in.")
