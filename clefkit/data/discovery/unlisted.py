"""Finds the test images when no list of IDs names them.

It takes the stated folders, else the layout's, else the images whose folder or ID says "test".
The IDs of train and valid show what this data set's IDs look like, which rules out stray images.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

from clefkit.data.discovery import names
from clefkit.data.discovery.directory import Directory
from clefkit.data.discovery.image_finder import Candidates, ImageFinder, choose_folders
from clefkit.data.discovery.names import Track
from clefkit.data.discovery.stated import AmbiguityError


@dataclass(frozen=True)
class UnlistedImageFinder:
    finder: ImageFinder
    labelled: Collection[str]
    """The IDs of train and valid."""
    follows_layout: bool

    def locate(self, track: Track) -> dict[str, Directory]:
        if stated := self.finder.stated.image_folders("test"):
            return _choose(self._without_labelled(_images_of_track(stated, track)), track)
        if pooled := self._test_images_in(self.finder.stated.image_folders(), track):
            return _choose(pooled, track)
        named = _images_of_track(self.finder.layout.image_folders("test"), track)
        found = self._test_images_in(self.finder.listing.directories, track)
        of_data_set = {one: ids for one, ids in found.items() if self._is_of_this_data_set(ids)}
        if self.follows_layout and named:
            below = {
                one: ids
                for one, ids in of_data_set.items()
                if any(one.path.is_relative_to(folder.path) for folder in named)
                and not names.is_discarded(*one.parts)
            }
            return _choose(below | named, track, named)
        if of_data_set or named or self.follows_layout:
            return _choose(of_data_set or self._without_labelled(named), track)
        # If the labelled IDs name their split, test IDs that do too belong to another data set.
        if any(map(names.split_in, names.by_prefix(self.labelled))):
            found = {one: ids for one, ids in found.items() if not names.split_in(min(ids))}
        return _choose(self._in_one_test_folder(found), track)

    def others(self, track: Track, taken: Collection[str]) -> Candidates:
        """Return the images that look like test images too, and were not taken."""
        listing = self.finder.listing
        return {
            one: rest
            for one, ids in self._test_images_in(listing.all_directories, track).items()
            if (rest := ids.difference(taken))
            and (one in listing.directories or self._is_of_this_data_set(rest))
        }

    def _without_labelled(self, found: Candidates) -> Candidates:
        """Drop labelled IDs that name their split: a test folder may hold train and valid too."""
        groups = names.by_prefix(self.labelled).items()
        labelled = {key for prefix, ids in groups if names.split_in(prefix) for key in ids}
        return {one: rest for one, ids in found.items() if (rest := ids - labelled)}

    def _test_images_in(self, folders: Sequence[Directory], track: Track) -> Candidates:
        found: Candidates = {}
        for directory in folders:
            for prefix, own_track, ids in directory.groups:
                split = names.split_in(prefix)
                if own_track != track or "test" not in (split, directory.split):
                    continue
                if directory.split == "test" and split in (None, "test"):
                    found.setdefault(directory, set()).update(ids)
                elif directory.split == "test" or self._is_of_this_data_set(ids[:1]):
                    found.setdefault(directory, set()).update(set(ids).difference(self.labelled))
        return {directory: ids for directory, ids in found.items() if ids}

    def _is_of_this_data_set(self, ids: Collection[str]) -> bool:
        """Say whether any ID looks like the labelled ones, unlike a plot's or another year's."""
        known = self._data_sets
        return not known or any(names.data_set_of(one) in known for one in names.by_prefix(ids))

    @cached_property
    def _data_sets(self) -> set[tuple[str, ...]]:
        return set(map(names.data_set_of, names.by_prefix(self.labelled)))

    def _in_one_test_folder(self, found: Candidates) -> Candidates:
        """Refuse two test folders with disjoint IDs, as nothing shows that they form one split."""

        def test_root(directory: Directory) -> tuple[str, ...]:
            splits = [names.split_in(name) for name in directory.parts]
            return directory.parts[: splits.index("test") + 1]

        for one, other in combinations(found, 2):
            if test_root(one) != test_root(other) and found[one].isdisjoint(found[other]):
                raise AmbiguityError(
                    f"The test images could be those in {one.path} or those in {other.path}.",
                    "test_images",
                )
        return found


def _images_of_track(folders: Sequence[Directory], track: Track) -> Candidates:
    return {directory: ids for directory in folders if (ids := directory.ids_in(track))}


def _choose(
    candidates: Candidates, track: Track, named: Collection[Directory] = ()
) -> dict[str, Directory]:
    """Accept folders that are parts of the split or copies of a part. Refuse a partial overlap."""
    for (one, ours), (other, theirs) in combinations(candidates.items(), 2):
        covered = any(ids >= ours | theirs for ids in candidates.values() if ours & theirs)
        if ours & theirs and not covered:
            raise AmbiguityError(
                f"The test images are in several places that disagree: {one.path} has "
                f"{min(ours - theirs)}, and {other.path} has {min(theirs - ours)}.",
                "test_images",
            )
    return choose_folders(candidates, "test", track, named=named)
