"""What BLEURT, AlignScore and `entailment` share: a network that gives two texts one number."""

import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from clefkit.api import UnavailableError
from clefkit.nn import best_device
from clefkit_plugins.metrics.device import inference, move_to_device
from clefkit_plugins.metrics.model_files import REMEDY, loading

MAX_TOKENS = 512
_BATCH_TOKENS = 4096
_WINDOW = 4096
"""How many pairs are held, and sorted by length, at a time."""


class Pair(NamedTuple):
    tokens: tuple[int, ...]
    second_start: int
    """Where token type 1 begins."""


class CrossEncoder(nn.ModuleDict):
    """An encoder and a linear head, in that order, under the names that the checkpoint has."""

    def forward(self, tokens: Tensor, mask: Tensor, types: Tensor) -> Tensor:
        """Return the head's only output, or with several classes the first one's probability."""
        encoder, head = self.values()
        output = encoder(input_ids=tokens, attention_mask=mask, token_type_ids=types)
        logits: Tensor = head(output.pooler_output)
        return (logits.softmax(dim=-1) if logits.shape[1] > 1 else logits)[:, 0]


def truncate_pair(
    first: Sequence[int], second: Sequence[int], room: int
) -> tuple[Sequence[int], Sequence[int]]:
    """Cut the longer text until both fit in `room` tokens. An odd token goes to the first text."""
    half = room // 2
    return first[: max(room - len(second), room - half)], second[: max(room - len(first), half)]


def score_pairs(
    network: nn.Module, pairs: Iterable[Pair], pad: int, advance: Callable[[int], None]
) -> Iterator[float]:
    """Yield `network(tokens, mask, types)` for each pair, in order."""
    device = best_device()
    move_to_device(network)
    remaining = iter(pairs)
    while window := list(islice(remaining, _WINDOW)):
        distinct = sorted(dict.fromkeys(window), key=lambda pair: -len(pair.tokens))
        advance(len(window) - len(distinct))
        values: dict[Pair, float] = {}
        for batch in _batches(distinct):
            with inference():
                output = network(*(part.to(device) for part in _padded(batch, pad)))
            values.update(zip(batch, output.tolist(), strict=True))
            advance(len(batch))
        yield from (values[pair] for pair in window)


def mean_support(probabilities: Iterator[float], shapes: Iterable[tuple[int, int]]) -> list[float]:
    """Return each image's mean, over claims, of the best chunk's support; 0 with no claim.

    `shapes` has each image's numbers of chunks and claims. The values come chunk by chunk.
    """
    values = []
    for chunks, claims in shapes:
        best = [0.0] * claims
        for _ in range(chunks):
            best = [max(next(probabilities), before) for before in best]
        values.append(fmean(best) if best else 0.0)
    return values


def _batches(longest_first: Sequence[Pair]) -> Iterator[Sequence[Pair]]:
    start = 0
    while start < len(longest_first):
        size = _BATCH_TOKENS // len(longest_first[start].tokens)
        yield longest_first[start : start + size]
        start += size


def _padded(batch: Sequence[Pair], pad: int) -> tuple[Tensor, Tensor, Tensor]:
    width = len(batch[0].tokens)
    tokens = torch.tensor([pair.tokens + (pad,) * (width - len(pair.tokens)) for pair in batch])
    positions = torch.arange(width)
    mask = positions < torch.tensor([[len(pair.tokens)] for pair in batch])
    second = positions >= torch.tensor([[pair.second_start] for pair in batch])
    return tokens, mask.long(), (mask & second).long()


def reading(path: Path) -> AbstractContextManager[None]:
    """Report a missing or unusable file of a model by its name."""
    if not path.is_file():
        raise UnavailableError(f"{path.parent} has no {path.name}. {REMEDY}")
    return loading(f"{path} cannot be used")


def read_weights(path: Path) -> Any:
    if path.suffix == ".safetensors":
        return load_file(path)
    # Memory mapping avoids reading the rest of a checkpoint, such as the optimiser's state.
    return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))


def load_weights(network: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Load a state dict strictly, with a short error message that names one tensor."""
    # Older versions of transformers stored this constant.
    weights = {key: value for key, value in weights.items() if not key.endswith(".position_ids")}
    wanted = network.state_dict()
    problems = {
        "lacks": wanted.keys() - weights.keys(),
        "holds, beyond what config.json describes,": weights.keys() - wanted.keys(),
        "differs from config.json in the shape of": {
            key for key in wanted.keys() & weights.keys() if wanted[key].shape != weights[key].shape
        },
    }
    for problem, keys in problems.items():
        if keys:
            more = f" and {len(keys) - 1} more" if len(keys) > 1 else ""
            raise ValueError(f"it {problem} {min(keys)}{more}")
    network.load_state_dict(weights)
