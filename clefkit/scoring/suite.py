"""Moved to `clefkit.scoring.measure`."""

from clefkit.scoring.measure import MetricSuite

__all__ = ["MetricSuite"]
