"""Moved to `clefkit.data.sample.folder`."""

from clefkit.data.sample.folder import draw_phantom

__all__ = ["draw_phantom"]
