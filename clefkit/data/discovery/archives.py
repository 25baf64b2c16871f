"""Moved to `clefkit.data.discovery.directory`."""

from clefkit.data.discovery.directory import damaged

__all__ = ["damaged"]
