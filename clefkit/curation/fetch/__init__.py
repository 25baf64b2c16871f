"""`clefkit data fetch`."""
