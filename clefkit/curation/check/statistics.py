"""Moved to `clefkit.curation.check.check`."""

from clefkit.curation.check.check import Band, CaptionStatistics, ConceptStatistics

__all__ = ["Band", "CaptionStatistics", "ConceptStatistics"]
