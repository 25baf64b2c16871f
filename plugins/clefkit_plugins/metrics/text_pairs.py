"""Loads and runs a network that reads two texts at once and gives one number."""

import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from pickle import UnpicklingError
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from clefkit.api import UnavailableError, brief_cause
from clefkit.nn import best_device

MAX_TOKENS = 512
_BATCH_TOKENS = 4096
_WINDOW = 4096
"""How many pairs are held, and sorted by length, at a time."""


class Pair(NamedTuple):
    tokens: tuple[int, ...]
    second_start: int
    """Where token type 1 begins."""


def cut_longest_first(
    first: Sequence[int], second: Sequence[int], room: int
) -> tuple[Sequence[int], Sequence[int]]:
    """Shorten the longer text until both fit. Where both are cut, the first keeps an odd token."""
    half = room // 2
    return first[: max(room - len(second), room - half)], second[: max(room - len(first), half)]


def score_pairs(
    network: nn.Module, pairs: Iterable[Pair], pad: int, advance: Callable[[int], None]
) -> Iterator[float]:
    """Yield `network(tokens, mask, types)` for each pair, in order."""
    device = best_device()
    network.to(device).eval()
    remaining = iter(pairs)
    while window := list(islice(remaining, _WINDOW)):
        distinct = sorted(dict.fromkeys(window), key=lambda pair: -len(pair.tokens))
        advance(len(window) - len(distinct))
        values: dict[Pair, float] = {}
        for batch in _batches(distinct):
            with torch.inference_mode():
                output = network(*(part.to(device) for part in _padded(batch, pad)))
            values.update(zip(batch, output.tolist(), strict=True))
            advance(len(batch))
        yield from (values[pair] for pair in window)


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


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Report a missing or unusable file of a model by its name."""
    remedy = "Fetch it again, or give the metric a complete copy as model=FOLDER."
    if not path.is_file():
        raise UnavailableError(f"{path.parent} has no {path.name}. {remedy}")
    try:
        yield
    except Exception as error:  # Five libraries parse these files, and raise many kinds.
        cause = brief_cause(error)
        raise UnavailableError(f"{path} cannot be used ({cause}). {remedy}") from error


def read_weights(path: Path) -> Mapping[str, Any]:
    if path.suffix == ".safetensors":
        return load_file(path)
    try:
        # Mapping leaves unread whatever else the file holds, such as an optimiser's state.
        stored: Mapping[str, Any] = torch.load(
            path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path)
        )
    except UnpicklingError as error:  # Its own message advises loading the file unsafely.
        raise ValueError("it is damaged, or holds more than tensors and plain values") from error
    return stored


def fill(network: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Copy in the weights, which must be exactly those that the network has."""
    # Older versions of transformers stored this constant.
    weights = {key: value for key, value in weights.items() if not key.endswith(".position_ids")}
    wanted = network.state_dict()
    faults = {
        "lacks": wanted.keys() - weights.keys(),
        "holds, beyond what config.json describes,": weights.keys() - wanted.keys(),
        "differs from config.json in the shape of": {
            key for key in wanted.keys() & weights.keys() if wanted[key].shape != weights[key].shape
        },
    }
    for fault, keys in faults.items():
        if keys:
            more = f" and {len(keys) - 1} more" if len(keys) > 1 else ""
            raise ValueError(f"it {fault} {min(keys)}{more}")
    network.load_state_dict(weights)
