"""Each image's highest scores, for the rules that choose how many concepts to assign."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from clefkit.api.decisions.f1 import f1_from_counts
from clefkit.api.records import MOST_CONCEPTS, Concepts, ConceptScores, multi_hot

_BLOCK_ROWS = 256


def row_blocks(rows: int) -> Iterator[slice]:
    """Split the rows into blocks, so that temporary arrays stay small."""
    return (slice(start, start + _BLOCK_ROWS) for start in range(0, rows, _BLOCK_ROWS))


def top_columns(values: NDArray[np.float32], count: int) -> NDArray[np.int64]:
    """Return the columns of each row's `count` highest values, best first. Ties go to the left."""
    width = values.shape[1]
    count = min(count, width)
    best = np.empty((len(values), count), dtype=np.int64)
    for rows in row_blocks(len(values) if count else 0):
        # How `argpartition` breaks ties depends on the processor. Non-negative floats sort as
        # their bits do, so one integer key can hold both the score and the column.
        bits = np.abs(values[rows], dtype=np.float32).view(np.int32).astype(np.int64)
        keys = np.arange(width) - (bits << 32)
        keys.partition(count - 1, axis=1)
        best[rows] = np.sort(keys[:, :count], axis=1) & 0xFFFFFFFF
    return best


def are_correct(
    scores: ConceptScores, columns: NDArray[np.int64], gold: Sequence[Concepts]
) -> NDArray[np.bool_]:
    return np.take_along_axis(multi_hot(gold, scores.concepts), columns, axis=1)


def search_top_k(scores: ConceptScores, gold: Sequence[Concepts], fewest: int) -> int:
    """Return the k, the same for all images, whose top k concepts give the best mean F1."""
    correct = are_correct(scores, top_columns(scores.values, MOST_CONCEPTS), gold)
    counts = np.arange(1, correct.shape[1] + 1)
    means = f1_from_counts(correct.cumsum(axis=1), counts, gold_sizes(gold)[:, None]).mean(axis=0)
    means[: min(max(fewest, 1), len(counts)) - 1] = -1
    return int(counts[means.argmax()])


def cuis_at(concepts: Concepts, columns: NDArray[np.int64]) -> Concepts:
    return tuple(concepts[column] for column in columns.tolist())


def gold_sizes(gold: Sequence[Concepts]) -> NDArray[np.int64]:
    """Count each image's gold concepts, including those with no score column: they cost recall."""
    return np.array([len(concepts) for concepts in gold], dtype=np.int64)
