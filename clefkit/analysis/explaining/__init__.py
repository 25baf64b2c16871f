"""`clefkit explain`: the reasons for a run's predictions, each with a test."""
