"""Moved to `clefkit.data.discovery.listing`."""

from clefkit.data.discovery.listing import holds_images, open_table

__all__ = ["holds_images", "open_table"]
