"""The ensemblers of taggers."""
