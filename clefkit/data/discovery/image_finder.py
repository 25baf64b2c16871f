"""Finds the folder of each image that a table lists.

The stated folders are tried first, then the layout's, then all others. Several may hold the same
IDs: copies, resized versions, or other splits that number their images alike. The folder with
the most wanted images wins, and another fills its gaps only if their common files are copies.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from clefkit.data.discovery import names
from clefkit.data.discovery.directory import Directory, common_parts
from clefkit.data.discovery.layouts import LayoutFiles
from clefkit.data.discovery.listing import Listing
from clefkit.data.discovery.names import Track
from clefkit.data.discovery.stated import AmbiguityError, StatedFiles, files_key

_FILES_COMPARED = 32

Candidates = dict[Directory, set[str]]
"""For each folder, the wanted IDs that it has."""


@dataclass(frozen=True)
class ImageFinder:
    listing: Listing
    stated: StatedFiles
    layout: LayoutFiles

    def locate(
        self, split: str, track: Track, ids: Collection[str], table: Directory, others: set[str]
    ) -> dict[str, Directory]:
        """Return each ID's folder. `table` is the table's folder, `others` other splits' IDs."""
        wanted = set(ids)

        def with_wanted(folders: Iterable[Directory]) -> Candidates:
            return {one: present for one in folders if (present := one.images.keys() & wanted)}

        if stated := self.stated.image_folders(split):
            return choose_folders(with_wanted(stated), split, track)
        if pooled := with_wanted(self.stated.image_folders()):
            candidates = _drop_other_subsets(pooled, split, track, others)
            return choose_folders(candidates, split, track, table)
        named = with_wanted(self.layout.image_folders(split))
        if any(present == wanted for present in named.values()):
            return choose_folders(named, split, track, named=named)
        # Only a folder named for the same split may complete the layout's folder.
        found = (
            one
            for one in self.listing.directories
            if not named or (one.split == split and not names.is_discarded(*one.parts))
        )
        candidates = _drop_other_subsets(with_wanted(found), split, track, others) | named
        return choose_folders(candidates, split, track, table, named)


def choose_folders(
    candidates: Candidates,
    split: str,
    track: Track,
    table: Directory | None = None,
    named: Collection[Directory] = (),
) -> dict[str, Directory]:
    """Take each image from the fullest folder that has it. The layout's (`named`) come first."""

    def affinity(directory: Directory) -> tuple[bool, bool, int]:
        """Rank a folder by its split, then its track, then its nearness to the table."""
        shared = common_parts([directory, table]) if table else ()
        own_track = any(track == own for _, own, _ in directory.groups)
        return directory.split == split, own_track, len(shared)

    readable = {directory: ids - directory.unreadable for directory, ids in candidates.items()}

    def rank(directory: Directory) -> tuple[object, ...]:
        if directory in named:
            return True, len(readable[directory])
        return False, len(readable[directory]), affinity(directory), not directory.packed

    chosen: list[Directory] = []
    for directory in sorted(candidates, key=rank, reverse=True):
        for earlier in chosen:
            shared = readable[earlier] & readable[directory]
            if _are_copies(earlier, directory, shared):
                continue
            mostly_shared = 2 * len(shared) > len(readable[earlier])
            if mostly_shared and earlier not in named and affinity(directory) >= affinity(earlier):
                raise AmbiguityError(
                    f"The {split} images could be those in {earlier.path} or those in "
                    f"{directory.path}, which have the same names but differ.",
                    files_key("images", split),
                )
            break  # It holds another version of the images, so it must not fill gaps.
        else:
            chosen.append(directory)
    folders: dict[str, Directory] = {}
    for ids in (candidates, readable):  # The last write wins: a readable file, in the best folder.
        for directory in reversed(chosen):
            folders |= dict.fromkeys(ids[directory], directory)
    return folders


def _drop_other_subsets(
    candidates: Candidates, split: str, track: Track, others: Collection[str]
) -> Candidates:
    """Drop other splits' and tracks' images: `train/7.jpg` is not `valid/7.jpg`."""
    kept = {}
    for directory, ids in candidates.items():
        if names.track_in(*directory.parts) not in (None, track):
            ids = ids & directory.ids_in(track)
        if directory.split not in (None, split):
            ids = {
                image_id
                for prefix, group in names.by_prefix(ids).items()
                for image_id in group
                if names.split_in(prefix) == split
                or (directory.split != "test" and image_id not in others)
            }
        if ids:
            kept[directory] = ids
    return kept


def _are_copies(one: Directory, other: Directory, ids: Collection[str]) -> bool:
    """Compare the sizes of a sample of files. Resizing or converting changes nearly all sizes."""
    sample = sorted(ids)[:: len(ids) // _FILES_COMPARED + 1]
    differing = 0
    for image_id in sample:
        ours, theirs = one.images[image_id][0], other.images[image_id][0]
        sizes = {one.size(ours), other.size(theirs)} - {None}
        differing += len(sizes) > 1
    return 2 * differing <= len(sample)
