"""Finds a data set's tables and images, however they were named, nested or zipped.

Callers use `folder.DataFolder`. Behind it:

1. `listing` walks the data folder. `directory` and `table_file` say what each folder and table
   holds, mostly from the words in their `names`.
2. `candidates` has the one way to choose: the user's files, then the layout's, then the search.
3. `rows` chooses the label tables in that way, `images` the lists of IDs and the folders of the
   listed images, and `unlisted` the test images that nothing lists.
4. `sources` tells the user what was used, what is missing and what looks wrong.
"""
