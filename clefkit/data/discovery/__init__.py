"""Finds a data set's tables and images, however they were named, nested or zipped.

Callers use `folder.DataFolder`. Behind it, the modules work in this order:

1. `listing` walks the data folder, and enters zips (`archives`) and Parquet files (`parquet`).
2. `directory` and `table_file` say what each folder and table holds, mostly from `names`.
3. `table_finder` chooses the label tables of train and valid, and `rows` divides pooled ones.
4. `split_finder` gathers each split's images, with `id_lists`, `image_finder` and `unlisted`.
5. `sources` and `doubts` tell the user what was used, what is missing and what looks wrong.

Steps 3 and 4 prefer the user's `[files]` (`stated`), then the edition's `layouts`, then a search.
"""
