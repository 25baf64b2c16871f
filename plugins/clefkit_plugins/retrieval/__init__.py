"""Nearest-neighbour search over image features."""
