"""The ensemblers of captioners."""
