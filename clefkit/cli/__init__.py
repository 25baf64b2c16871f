"""The command line: each command makes one call to the Python API and prints the result."""
