"""Reads and writes CSV files: submissions, gold labels and lists of IDs.

`reader` runs the steps: `text` decodes the file, `shape` finds the delimiter and the header,
`records` splits the rows, `columns` picks the column of labels, and `labels` parses it. `wide`
runs the same steps on tables with several values in a row.
"""
