"""AlignScore from its training checkpoint: a RoBERTa encoder and the three-way head."""

from collections.abc import Iterator, Sequence
from itertools import chain, islice, product
from pathlib import Path
from statistics import fmean

from tokenizers import Tokenizer
from torch import Tensor, nn
from transformers import RobertaConfig, RobertaModel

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

_ROOM = MAX_TOKENS - 4
_OFFICIAL_BATCH = 32
_USED_PARTS = ("base_model.", "tri_layer.")


class _Network(nn.Module):
    def __init__(self, config: RobertaConfig) -> None:
        super().__init__()
        self.base_model = RobertaModel(config)
        self.tri_layer = nn.Linear(config.hidden_size, 3)

    def forward(self, tokens: Tensor, mask: Tensor, types: Tensor) -> Tensor:
        output = self.base_model(input_ids=tokens, attention_mask=mask, token_type_ids=types)
        logits: Tensor = self.tri_layer(output.pooler_output)
        return logits.softmax(dim=-1)[:, 0]


class Aligner:
    def __init__(self, checkpoint: Path, backbone: Path) -> None:
        """`backbone` is a folder with RoBERTa's configuration and tokenizer."""
        with reading(path := backbone / "config.json"):
            config = RobertaConfig.from_json_file(path)
            self._network = _Network(config)
        with reading(path := backbone / "tokenizer.json"):
            self._tokenizer = Tokenizer.from_file(str(path))
            self._tokenizer.no_padding()
            self._tokenizer.no_truncation()
            known = self._tokenizer.get_vocab()
            if not {"<s>", "</s>", "<pad>"} <= known.keys() or len(known) > config.vocab_size:
                raise ValueError("it is not the tokenizer of config.json's RoBERTa")
            self._start, self._end, self._pad = known["<s>"], known["</s>"], known["<pad>"]
        with reading(checkpoint):
            stored = read_weights(checkpoint).get("state_dict", {})
            fill(self._network, {key: stored[key] for key in stored if key.startswith(_USED_PARTS)})

    def support(
        self, chunks: Sequence[list[str]], claims: Sequence[list[str]], reporter: Reporter
    ) -> list[float]:
        """For each image, average its claims' best probability over its chunks; 0 with no claim."""
        rows = list(zip(chunks, claims, strict=True))
        pairs = chain.from_iterable(self._pairs(*row) for row in rows)
        total = sum(len(contexts) * len(sentences) for contexts, sentences in rows)
        values = []
        with reporter.progress("AlignScore", total) as advance:
            probabilities = score_pairs(self._network, pairs, self._pad, advance)
            for contexts, sentences in rows:
                best = [0.0] * len(sentences)
                for _ in contexts:
                    best = [max(next(probabilities), before) for before in best]
                values.append(fmean(best) if best else 0.0)
        return values

    def _pairs(self, chunks: list[str], claims: list[str]) -> Iterator[Pair]:
        remaining = product(map(self._encode, chunks), map(self._encode, claims))
        while group := list(islice(remaining, _OFFICIAL_BATCH)):
            # Upstream cuts only chunks, unless that would leave nothing of one. It then cuts
            # the longer text, in every pair of that batch of the image's pairs.
            cut_both = any(
                len(claim) >= _ROOM and len(chunk) + len(claim) > _ROOM for chunk, claim in group
            )
            for chunk, claim in group:
                first, second = (
                    cut_longest_first(chunk, claim, _ROOM)
                    if cut_both
                    else (chunk[: _ROOM - len(claim)], claim)
                )
                tokens = (self._start, *first, self._end, self._end, *second, self._end)
                yield Pair(tokens, second_start=len(tokens))  # RoBERTa has one token type.

    def _encode(self, text: str) -> list[int]:
        tokens: list[int] = self._tokenizer.encode(text, add_special_tokens=False).ids
        return tokens
