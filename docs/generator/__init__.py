"""Writes docs/reference from the code: `make reference`. It imports no torch."""
