"""Moved to `clefkit.scoring.gold`."""

from clefkit.scoring.gold import fitted_on, source_run, unseen_part

__all__ = ["fitted_on", "source_run", "unseen_part"]
