"""BERTScore's encoder and greedy matching of tokens, for any number of pairs in bounded memory."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
import transformers
from torch import Tensor
from torch.nn.functional import normalize
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModel

from clefkit.api import Evaluation, Reporter, UnavailableError, UsageError, clean_caption
from clefkit.nn import best_device, from_pretrained, quiet_transformers
from clefkit_plugins.metrics.cache import VectorCache
from clefkit_plugins.metrics.device import inference, move_to_device
from clefkit_plugins.metrics.model_files import fingerprint, loading
from clefkit_plugins.metrics.text_models import let_deberta_autocast, load_tokenizer, max_positions

T = TypeVar("T")
Tokens = tuple[int, ...]

_TOKENIZER_BATCH = 1024
# The most tokens in a batch, and the most padding: about as much as another batch would cost.
_CPU_BUDGET = (1024, 48)
_GPU_BUDGET = (4096, 1024)

Pair = tuple[Tokens, Tokens]
"""A candidate and its reference."""
Matches = tuple[list[float], list[float]]
"""For each token of the two texts, its cosine with the closest token of the other."""

# Tokens in one group of pairs: 270 MB at width 1,024. As many again are kept for later groups.
_TOKENS_IN_MEMORY = 65_536


class TokenEncoder:
    """The transformers model in `folder`, up to and including `layer`, in fp32."""

    def __init__(self, folder: Path, layer: int) -> None:
        self.device = best_device()
        files = fingerprint(folder.glob("*"))
        self.fingerprint = f"{files} {layer} {self.device.type} {transformers.__version__}"
        """Changes whenever the same tokens could get other embeddings."""
        with loading(f"The model in {folder} could not be loaded"), quiet_transformers():
            self.model = _load_model(folder, layer)
            self._tokenizer = load_tokenizer(folder, self.model.config.vocab_size)
        move_to_device(self.model)
        let_deberta_autocast(self.model)
        self.max_tokens: int = min(self._tokenizer.model_max_length, max_positions(self.model))
        self.special_tokens = {self._tokenizer.cls_token_id, self._tokenizer.sep_token_id} - {None}
        self.empty: Tokens = tuple(self._tokenizer("")["input_ids"])
        """The tokens of an empty text."""

    def tokenize(self, texts: Iterable[str]) -> list[Tokens]:
        prepared = list(map(self._prepared, texts))
        tokens: list[Tokens] = []
        for start in range(0, len(prepared), _TOKENIZER_BATCH):
            batch = prepared[start : start + _TOKENIZER_BATCH]
            encoded = self._tokenizer(batch, truncation=True, max_length=self.max_tokens)
            tokens.extend(map(tuple, encoded["input_ids"]))
        return tokens

    def spans(self, text: str) -> list[tuple[int, int]]:
        """Return where each token of a stripped text starts and ends, less the special ones."""
        prepared = self._prepared(text)
        encoded = self._tokenizer(
            prepared,
            truncation=True,
            max_length=self.max_tokens - len(self.empty),
            add_special_tokens=False,
            return_offsets_mapping=True,
        )
        added = len(prepared) - len(text)
        return [(start - added, end - added) for start, end in encoded["offset_mapping"]]

    def _prepared(self, text: str) -> str:
        # bert-score asks these tokenizers for a leading space, but transformers 5 ignores that.
        spaced = type(self._tokenizer).__name__ in ("RobertaTokenizer", "GPT2Tokenizer")
        text = text.strip()
        return f" {text}" if spaced and text else text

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


@dataclass
class TokenWeights:
    """How much each token counts in its text's mean."""

    by_token: dict[int, float]
    default: float

    def of(self, text: Tokens) -> list[float]:
        return [self.by_token.get(token, self.default) for token in text]


def idf_weights(references: Sequence[Tokens]) -> TokenWeights:
    counts = Counter(token for text in references for token in set(text))
    total = len(references) + 1
    weights = {token: math.log(total / (count + 1)) for token, count in counts.items()}
    return TokenWeights(weights, math.log(total))


def greedy_f1(pair: Pair, vectors: dict[Tokens, Tensor], weights: TokenWeights) -> float:
    """Match each token with the other text's closest. A text with no weight at all scores 0."""
    return weighted_f1(closest(*(vectors[text] for text in pair)), map(weights.of, pair))


def closest(candidate: Tensor, reference: Tensor) -> Matches:
    with torch.autocast("cpu", enabled=False):
        cosines = candidate @ reference.T
    return cosines.amax(dim=1).tolist(), cosines.amax(dim=0).tolist()


def weighted_f1(matches: Matches, weights: Iterable[Sequence[float]]) -> float:
    precision, recall = map(_mean, matches, weights)
    return 2 * precision * recall / (precision + recall) if precision + recall else 0.0


class BertScorer:
    """A loaded encoder and its token weights: idf over `corpus`, or equal without one."""

    def __init__(
        self, encoder: TokenEncoder, corpus: Sequence[str] | None, cache_gb: float, revision: int
    ) -> None:
        self._encoder, self._cache_gb, self._idf = encoder, cache_gb, corpus is not None
        self._fingerprint = f"{revision}:{encoder.fingerprint}"
        if corpus is None:
            self._weights = TokenWeights(dict.fromkeys(encoder.special_tokens, 0.0), 1.0)
        else:
            references = encoder.tokenize(map(clean_caption, corpus))
            if len(references) == 1:
                raise UnavailableError(
                    "With idf, BERTScore weighs tokens by their rarity, so it needs several "
                    "images. Score more at once, or pass idf=false."
                )
            self._weights = idf_weights(references)

    def compare(self, evaluation: Evaluation[str], reporter: Reporter) -> list[float]:
        f1 = partial(greedy_f1, weights=self._weights)
        return [value or 0.0 for value in self.apply(f1, clean_caption, evaluation, reporter)]

    def apply(
        self,
        match: Callable[[Pair, dict[Tokens, Tensor]], T],
        clean: Callable[[str], str],
        evaluation: Evaluation[str],
        reporter: Reporter,
    ) -> list[T | None]:
        """Call `match` on the embeddings of each pair. A pair with an empty text gets None."""
        encoder = self._encoder
        candidates = encoder.tokenize(map(clean, evaluation.predicted))
        references = encoder.tokenize(map(clean, evaluation.gold))
        pairs = list(zip(candidates, references, strict=True))
        nonempty = [pair for pair in pairs if encoder.empty not in pair]

        def warn(count: int, problem: str) -> None:
            if count:
                reporter.warn(f"BERTScore: in {count:,} of {len(pairs):,} pairs, {problem}.")

        rows = zip(evaluation.predicted, evaluation.gold, strict=True)
        warn(
            len(pairs) - len(nonempty) - sum(row == ("", "") for row in rows),  # Those score 1.
            "a text is empty after cleaning, so the pair scores 0",
        )
        if self._idf:
            warn(
                sum(not all(any(self._weights.of(text)) for text in pair) for pair in nonempty),
                "a text has only tokens that are in every reference, so with idf the pair scores "
                "0. Score more images at once, or pass idf=false",
            )
        warn(
            sum(max(map(len, pair)) >= encoder.max_tokens for pair in nonempty),
            f"a text reaches the limit of {encoder.max_tokens:,} tokens, and is truncated there",
        )

        folder = evaluation.cache if self._cache_gb else None
        file = folder / "references.sqlite" if folder else None
        max_bytes = int(self._cache_gb * 1e9)
        cache = VectorCache(file, max_bytes, self._fingerprint, references, reporter)
        with closing(cache):
            scores = self._score(match, nonempty, cache, reporter)
        if cache.is_full:
            reporter.note(
                f"The cache in {evaluation.cache} is full at {self._cache_gb:g} GB, so some "
                "references will be encoded again next time. Raise cache_gb to keep them all."
            )
        return [scores.get(pair) for pair in pairs]

    def _score(
        self,
        match: Callable[[Pair, dict[Tokens, Tensor]], T],
        pairs: Iterable[Pair],
        cache: VectorCache[Tokens],
        reporter: Reporter,
    ) -> dict[Pair, T]:
        # This order puts the uses of a candidate together, and candidates of one length in a batch.
        groups = list(_groups(sorted(set(pairs), key=lambda pair: (len(pair[0]), pair))))
        references = {reference for group in groups for _, reference in group}
        texts = [dict.fromkeys(text for pair in group for text in pair) for group in groups]
        last_use = {text: index for index, needed in enumerate(texts) for text in needed}
        scores: dict[Pair, T] = {}
        vectors: dict[Tokens, Tensor] = {}
        with reporter.progress("BERTScore", sum(map(len, texts))) as advance:
            for index, (group, needed) in enumerate(zip(groups, texts, strict=True)):
                new = [text for text in needed if text not in vectors]
                advance(len(needed) - len(new))
                # Separate batches, so that what is cached cannot change a candidate's rounding.
                gold = [text for text in new if text in references]
                vectors |= self._cached(gold, cache, advance)
                candidates = [text for text in new if text not in references]
                vectors |= self._encoder.encode(candidates, advance)
                scores |= {pair: match(pair, vectors) for pair in group}
                latest_first = dict.fromkeys([group[-1][0], *reversed(vectors)])
                kept = _within_memory(text for text in latest_first if last_use[text] > index)
                vectors = {text: vectors[text] for text in kept}
        return scores

    def _cached(
        self, texts: Sequence[Tokens], cache: VectorCache[Tokens], advance: Callable[[int], None]
    ) -> dict[Tokens, Tensor]:
        """Return the embeddings of `texts`, encoding and storing those that the cache lacks."""
        stored = cache.read(texts)
        found = {text: torch.tensor(flat).view(len(text), -1) for text, flat in stored.items()}
        advance(len(found))
        encoded = self._encoder.encode([text for text in texts if text not in found], advance)
        cache.write({text: vectors.numpy() for text, vectors in encoded.items()})
        return found | encoded


def _groups(pairs: Iterable[Pair]) -> Iterator[list[Pair]]:
    """Split the pairs into groups, each ending once its distinct texts reach the memory budget."""
    group: list[Pair] = []
    seen: set[Tokens] = set()
    size = 0
    for pair in pairs:
        group.append(pair)
        size += sum(map(len, set(pair) - seen))
        seen.update(pair)
        if size >= _TOKENS_IN_MEMORY:
            yield group
            group, seen, size = [], set(), 0
    if group:
        yield group


def _within_memory(texts: Iterable[Tokens]) -> Iterator[Tokens]:
    room = _TOKENS_IN_MEMORY
    for text in texts:
        if (room := room - len(text)) < 0:
            return
        yield text


def _mean(values: Sequence[float], weights: Sequence[float]) -> float:
    total = sum(weights)
    weighted = sum(value * weight for value, weight in zip(values, weights, strict=True))
    return weighted / total if total else 0.0
