"""Decision rules, which turn scores into concept sets, and the F1 that they are tuned for."""

from clefkit.api.decisions.f1 import f1_from_counts, f1_from_sets
from clefkit.api.decisions.rule import DecisionRule

__all__ = ["DecisionRule", "f1_from_counts", "f1_from_sets"]
