"""BLEURT-20 from the files of bleurt-pytorch: a RemBERT encoder and a linear regression head."""

import json
from collections.abc import Mapping
from itertools import starmap
from pathlib import Path
from typing import Any

from sentencepiece import SentencePieceProcessor
from torch import nn
from transformers import RemBertConfig, RemBertModel

from clefkit.api import Evaluation, Reporter, clean_caption
from clefkit_plugins.metrics.text_pairs import (
    MAX_TOKENS,
    CrossEncoder,
    Pair,
    load_weights,
    read_weights,
    reading,
    score_pairs,
    truncate_pair,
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


class BleurtScorer:
    """The BLEURT model in `folder`, with its tokenizer."""

    def __init__(self, folder: Path) -> None:
        with reading(path := folder / "config.json"):
            settings = json.loads(path.read_bytes())
            self._network = _build_network(settings)
        with reading(path := folder / "spm.model"):
            # SentencePiece itself, as in bleurt-pytorch: transformers 5 would convert the model.
            self._tokenizer = SentencePieceProcessor()
            self._tokenizer.LoadFromSerializedProto(path.read_bytes())
            self._start, self._end = map(self._tokenizer.piece_to_id, ("[CLS]", "[SEP]"))
            if self._tokenizer.unk_id() in (self._start, self._end):
                raise ValueError("it lacks [CLS] or [SEP]")
            if self._tokenizer.get_piece_size() > settings["vocab_size"]:
                raise ValueError("it has more pieces than the model")
        safe = folder / "model.safetensors"
        with reading(path := safe if safe.is_file() else folder / "pytorch_model.bin"):
            weights = read_weights(path)
            load_weights(self._network, {_rembert_name(key): weights[key] for key in weights})

    def compare(self, evaluation: Evaluation[str], reporter: Reporter) -> list[float]:
        pairs = starmap(self._pair, zip(evaluation.gold, evaluation.predicted, strict=True))
        with reporter.progress("BLEURT", len(evaluation.gold)) as advance:
            return list(score_pairs(self._network, pairs, 0, advance))

    def _pair(self, reference: str, candidate: str) -> Pair:
        first, second = (
            self._tokenizer.encode(clean_caption(text)) for text in (reference, candidate)
        )
        first, second = truncate_pair(first, second, MAX_TOKENS - 3)
        return Pair((self._start, *first, self._end, *second, self._end), len(first) + 2)


def _build_network(settings: Mapping[str, Any]) -> CrossEncoder:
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
    rembert = RemBertModel(config)
    if not settings.get("embedding_size"):
        rembert.encoder.add_module("embedding_hidden_mapping_in", nn.Identity())
    return CrossEncoder({"bleurt": rembert, "classifier": nn.Linear(config.hidden_size, 1)})


def _rembert_name(key: str) -> str:
    return key.replace(".embedding_projection.", ".embedding_hidden_mapping_in.")
