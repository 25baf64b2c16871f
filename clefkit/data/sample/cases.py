"""Moved to `clefkit.data.sample.folder`."""

from clefkit.data.sample.folder import CUIS, ID_PREFIX, SIZES, Case, draw_cases

__all__ = ["CUIS", "ID_PREFIX", "SIZES", "Case", "draw_cases"]
