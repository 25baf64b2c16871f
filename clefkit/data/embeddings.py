"""Moved to `clefkit.data.arrays`."""

from clefkit.data.arrays import find_rows, read_embeddings, require_embeddings

__all__ = ["find_rows", "read_embeddings", "require_embeddings"]
