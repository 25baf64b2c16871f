"""To go, once `map_over_processes` has a home in nn."""

from clefkit.distributed.group import map_over_processes

__all__ = ["map_over_processes"]
