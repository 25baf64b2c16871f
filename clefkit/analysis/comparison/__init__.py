"""`clefkit compare`: systems side by side, with intervals and paired tests."""
