"""Finds the files in a folder of test images that are no test images, such as copies of others."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from pathlib import Path

from clefkit.data.discovery import names
from clefkit.data.discovery.directory import Directory
from clefkit.data.ids import in_official_order

_FILES_COMPARED = 8


@dataclass(frozen=True)
class StrayFinder:
    labelled: Collection[str]
    """The IDs of train and valid."""
    locate_labelled: Callable[[], list[Mapping[str, Directory]]]
    """Returns the folder of each image of train, and of valid."""

    def among(self, found: Mapping[str, Directory]) -> set[str]:
        """Return the IDs of the images that belong to another split, or only repeat a file."""
        strays = self._labelled_images(found) | self._renamed_copies(found)
        return strays | self._named_unlike_the_rest(found.keys() - strays)

    def beside(self, found: Mapping[str, Directory]) -> set[str]:
        """Return the labelled IDs that are in the test images' own folders, and were not taken."""
        folders = {directory for directory in found.values() if directory.split == "test"}
        return {
            image_id
            for directory in folders
            for image_id in directory.images.keys() - found.keys()
            if image_id in self.labelled
            and all(split.get(image_id) not in folders for split in self._labelled_folders)
        }

    def _labelled_images(self, found: Mapping[str, Directory]) -> set[str]:
        shared = found.keys() & self.labelled
        named = {image_id for image_id in shared if names.split_in(image_id) in ("train", "valid")}
        unsure = in_official_order(shared - named)

        def is_copy(image_id: str) -> bool:
            return self._repeats(found, image_id, image_id)

        if sum(not is_copy(image_id) for image_id in unsure[:_FILES_COMPARED]) > 1:
            # Each split numbers its own images, so only those after the last test image stray.
            return named | set(takewhile(is_copy, reversed(unsure)))
        copies = set(filter(is_copy, unsure))
        return named | (copies if len(copies) < len(found) else set())

    def _renamed_copies(self, found: Mapping[str, Directory]) -> set[str]:
        """File managers add words or a number to the name, as in `x copy` and `x (1)`."""
        return {
            image_id
            for image_id in found
            for original in re.split(r"[ ()]+", image_id)
            if original != image_id and self._repeats(found, image_id, original)
        }

    def _named_unlike_the_rest(self, ids: Collection[str]) -> set[str]:
        """Where the labelled IDs and most test IDs follow one pattern, return the other IDs."""
        prefixes = names.by_prefix(self.labelled)
        if len(prefixes) > names.MOST_ID_PREFIXES:
            return set()
        data_sets = set(map(names.data_set_of, prefixes))
        odd = {
            image_id
            for prefix, group in names.by_prefix(ids).items()
            if names.data_set_of(prefix) not in data_sets
            or names.split_in(prefix) in ("train", "valid")
            for image_id in group
        }
        return odd if 2 * len(odd) < len(ids) else set()

    def _repeats(self, found: Mapping[str, Directory], image_id: str, original: str) -> bool:
        """Say whether a test file shows the same picture as another file, of the ID `original`."""
        from clefkit.data.duplicates import are_copies  # Most scoring needs no NumPy.

        splits = self._labelled_folders if original in self.labelled else []
        return any(
            are_copies(_file(found[image_id], image_id), _file(split[original], original))
            for split in ([*splits, found] if original != image_id else splits)
            if original in split and original in split[original].images
        )

    @cached_property
    def _labelled_folders(self) -> list[Mapping[str, Directory]]:
        return self.locate_labelled()


def _file(directory: Directory, image_id: str) -> Path:
    name = directory.images[image_id][0]
    return directory.unpack([name]) / name
