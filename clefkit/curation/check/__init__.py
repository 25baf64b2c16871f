"""`clefkit data check`."""
