"""Reading and writing CSV files: submissions, gold labels and lists of IDs."""
