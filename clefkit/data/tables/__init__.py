"""Reads and writes CSV files: submissions, gold labels and lists of IDs.

`text` decodes a file and splits its records, `shape` finds its delimiter, header and columns with
`id_column` and `headings`, and `reader` parses the labels. `lookups` and `wide` read other tables
by the same first two steps.
"""
