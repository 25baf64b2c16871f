"""Validates and scores prediction files. The metrics and their models are plugins."""
