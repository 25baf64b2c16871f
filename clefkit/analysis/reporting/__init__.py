"""`clefkit report`: one self-contained HTML page about runs and prediction files."""
