"""Finds the test images where no list names them, by their folders and their IDs."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

from clefkit.data.discovery import names
from clefkit.data.discovery.ambiguity import AmbiguityError
from clefkit.data.discovery.directory import Directory
from clefkit.data.discovery.images import Candidates, ImageFinder, choose_folders
from clefkit.data.discovery.names import Track


@dataclass(frozen=True)
class UnlistedImages:
    finder: ImageFinder
    labelled: Collection[str]
    """The IDs of train and valid."""
    follows_layout: bool

    def locate(self, track: Track) -> dict[str, Directory]:
        if stated := self.finder.stated.image_folders("test"):
            return _choose(self._without_labelled(_all_of(stated, track)), track)
        if pooled := self._test_images_in(self.finder.stated.image_folders(), track):
            return _choose(pooled, track)
        named = _all_of(self.finder.layout.image_folders("test"), track)
        found = self._test_images_in(self.finder.listing.directories, track)
        alike = {one: ids for one, ids in found.items() if self._is_of_this_data_set(ids)}
        if self.follows_layout and named:
            below = {
                one: ids
                for one, ids in alike.items()
                if any(one.path.is_relative_to(folder.path) for folder in named)
                and not names.is_set_aside(*one.parts)
            }
            return _choose(below | named, track, named)
        if alike or named or self.follows_layout:
            return _choose(alike or self._without_labelled(named), track)
        # Where the IDs name their data set and split, other IDs are of another data set.
        if self._ids_tell_splits:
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

    @cached_property
    def _ids_tell_splits(self) -> bool:
        return any(map(names.split_in, names.by_prefix(self.labelled)))

    def _without_labelled(self, found: Candidates) -> Candidates:
        """A folder of test images may hold the other splits too."""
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
        """Tell test images from a plot in `test/`, and from those of another year."""
        known = self._data_sets
        return not known or any(names.data_set_of(one) in known for one in names.by_prefix(ids))

    @cached_property
    def _data_sets(self) -> set[tuple[str, ...]]:
        return set(map(names.data_set_of, names.by_prefix(self.labelled)))

    def _in_one_test_folder(self, found: Candidates) -> Candidates:
        """With IDs that tell nothing, two test folders cannot be known to be parts of one."""

        def top(directory: Directory) -> tuple[str, ...]:
            at = next(
                at for at, name in enumerate(directory.parts) if names.split_in(name) == "test"
            )
            return directory.parts[: at + 1]

        for one, other in combinations(found, 2):
            if top(one) != top(other) and found[one].isdisjoint(found[other]):
                raise AmbiguityError(
                    f"The test images could be those in {one.path} or those in {other.path}.",
                    "test_images",
                )
        return found


def _all_of(folders: Sequence[Directory], track: Track) -> Candidates:
    found: Candidates = {}
    for directory in folders:
        for _, own_track, ids in directory.groups:
            if own_track == track:
                found.setdefault(directory, set()).update(ids)
    return found


def _choose(
    candidates: Candidates, track: Track, named: Collection[Directory] = ()
) -> dict[str, Directory]:
    """Folders may be parts of the split or copies of a part. Two that only overlap are neither."""
    for (one, ours), (other, theirs) in combinations(candidates.items(), 2):
        whole = any(ids >= ours | theirs for ids in candidates.values() if ours & theirs)
        if ours & theirs and not whole:
            raise AmbiguityError(
                f"The test images are in several places that disagree: {one.path} has "
                f"{min(ours - theirs)}, and {other.path} has {min(theirs - ours)}.",
                "test_images",
            )
    return choose_folders(candidates, "test", track, named=named)
