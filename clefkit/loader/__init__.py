"""Finds and loads plugins: installed ones, and classes from a file, a script or a notebook."""
