"""Guided decoding (DMMCS), for the captioners. The search itself is in `clefkit.nn`."""
