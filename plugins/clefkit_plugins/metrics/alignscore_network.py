"""AlignScore from its training checkpoint: a RoBERTa encoder and the three-way entailment head."""

from collections.abc import Iterator, Sequence
from itertools import chain, islice, product
from pathlib import Path

from tokenizers import Tokenizer
from torch import nn
from transformers import RobertaConfig, RobertaModel

from clefkit.api import Reporter
from clefkit_plugins.metrics.text_pairs import (
    MAX_TOKENS,
    CrossEncoder,
    Pair,
    load_weights,
    mean_support,
    read_weights,
    reading,
    score_pairs,
    truncate_pair,
)

_ROOM = MAX_TOKENS - 4  # A pair has four special tokens.
_OFFICIAL_BATCH = 32


class AlignScorer:
    """Scores how well chunks of a reference support the sentences of a caption."""

    def __init__(self, checkpoint: Path, backbone: Path) -> None:
        """Load the checkpoint. The folder `backbone` has RoBERTa's configuration and tokenizer."""
        with reading(path := backbone / "config.json"):
            config = RobertaConfig.from_json_file(path)
            encoder, head = RobertaModel(config), nn.Linear(config.hidden_size, 3)
            self._network = CrossEncoder({"base_model": encoder, "tri_layer": head})
        with reading(path := backbone / "tokenizer.json"):
            self._tokenizer = Tokenizer.from_file(str(path))
            self._tokenizer.no_padding()
            self._tokenizer.no_truncation()
            vocab = self._tokenizer.get_vocab()
            if not {"<s>", "</s>", "<pad>"} <= vocab.keys() or len(vocab) > config.vocab_size:
                raise ValueError("it is not the tokenizer of config.json's RoBERTa")
            self._start, self._end, self._pad = vocab["<s>"], vocab["</s>"], vocab["<pad>"]
        with reading(checkpoint):
            stored = read_weights(checkpoint).get("state_dict", {})
            used = {key: stored[key] for key in stored if key.partition(".")[0] in self._network}
            load_weights(self._network, used)

    def score(
        self, chunks: Sequence[list[str]], claims: Sequence[list[str]], reporter: Reporter
    ) -> list[float]:
        """Return each image's mean, over claims, of the best chunk's support; 0 with no claim."""
        rows = list(zip(chunks, claims, strict=True))
        pairs = chain.from_iterable(self._pairs(*row) for row in rows)
        shapes = [(len(contexts), len(sentences)) for contexts, sentences in rows]
        with reporter.progress("AlignScore", sum(a * b for a, b in shapes)) as advance:
            return mean_support(score_pairs(self._network, pairs, self._pad, advance), shapes)

    def _pairs(self, chunks: list[str], claims: list[str]) -> Iterator[Pair]:
        remaining = product(map(self._encode, chunks), map(self._encode, claims))
        while batch := list(islice(remaining, _OFFICIAL_BATCH)):
            # The authors' code truncates only the chunk, unless that would leave none of it. Then
            # it truncates the longer text instead, in every pair of the same batch.
            cut_both = any(
                len(claim) >= _ROOM and len(chunk) + len(claim) > _ROOM for chunk, claim in batch
            )
            for chunk, claim in batch:
                first, second = (
                    truncate_pair(chunk, claim, _ROOM)
                    if cut_both
                    else (chunk[: _ROOM - len(claim)], claim)
                )
                tokens = (self._start, *first, self._end, self._end, *second, self._end)
                yield Pair(tokens, second_start=len(tokens))  # RoBERTa has one token type.

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)
