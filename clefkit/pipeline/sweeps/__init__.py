"""`clefkit run sweep`: a grid of options times seeds, each an ordinary run."""
