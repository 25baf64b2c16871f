"""`clefkit report`: one self-contained HTML page about some runs."""
