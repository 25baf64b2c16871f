"""Finds and loads plugins: installed ones, and classes from a file, a script or a notebook.

A result belongs to the code and the files that made it, so a plugin's `Source` is in its cache
keys, and an edit resumes no checkpoint. The source is the class's module, the user's modules that
it imports, and the files that they read. The same holds for each metric that its options name. A
bundled plugin goes by its `revision` instead.

A run keeps a copy of the source, with the smaller files that the code reads at import by a relative
path or finds through `__file__`. Any other file is read where it was, and prediction stops if that
file or an installed metric has changed. The copy does not outlive an uninstall if the code looks up
its own package by name, as with `importlib.metadata`.
"""
