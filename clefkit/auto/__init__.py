"""`clefkit run auto`: the best upload in a given time."""
