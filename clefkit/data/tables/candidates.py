"""Moved to `clefkit.data.tables.wide`."""

from clefkit.data.tables.wide import read_candidates

__all__ = ["read_candidates"]
