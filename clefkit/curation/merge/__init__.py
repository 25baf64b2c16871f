"""`clefkit data merge`."""
