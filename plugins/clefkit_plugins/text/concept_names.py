"""To go, once its last use has."""

from clefkit.api import concept_names

__all__ = ["concept_names"]
