"""Finds the file of each image of a split, among folders that may hold copies or other splits."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from clefkit.data.discovery import names
from clefkit.data.discovery.ambiguity import AmbiguityError
from clefkit.data.discovery.directory import Directory, shared_parts
from clefkit.data.discovery.layouts import LayoutFiles
from clefkit.data.discovery.listing import Listing
from clefkit.data.discovery.names import Track
from clefkit.data.discovery.stated import StatedFiles, key_of

_FILES_COMPARED = 32

Candidates = dict[Directory, set[str]]
"""For each folder, the wanted IDs that it has."""


@dataclass(frozen=True)
class ImageFinder:
    listing: Listing
    stated: StatedFiles
    layout: LayoutFiles

    def locate(
        self,
        split: str,
        track: Track,
        ids: Collection[str],
        *,
        table: Directory,
        of_other_splits: Collection[str],
    ) -> dict[str, Directory]:
        """Return the folder of each of these images, which a `table` lists."""
        wanted = set(ids)

        def having(folders: Iterable[Directory]) -> Candidates:
            return {one: some for one in folders if (some := one.images.keys() & wanted)}

        if stated := self.stated.image_folders(split):
            return choose_folders(having(stated), split, track)
        if pooled := having(self.stated.image_folders()):
            return choose_folders(_own(pooled, split, track, of_other_splits), split, track, table)
        named = having(self.layout.image_folders(split))
        if any(some == wanted for some in named.values()):
            return choose_folders(named, split, track, named=named)
        # Beside the layout's folder, only one of the same split counts.
        found = (
            one
            for one in self.listing.directories
            if not named or (one.split == split and not names.is_set_aside(*one.parts))
        )
        candidates = _own(having(found), split, track, of_other_splits) | named
        return choose_folders(candidates, split, track, table, named)


def choose_folders(
    candidates: Candidates,
    split: str,
    track: Track,
    table: Directory | None = None,
    named: Collection[Directory] = (),
) -> dict[str, Directory]:
    """Take each image from the fullest folder that has it. The layout's, `named`, come first."""

    def fitness(directory: Directory) -> tuple[bool, bool, int]:
        """How well its place suits the split, the track and the table."""
        shared = shared_parts([directory, table]) if table else ()
        own_track = any(track == one for _, one, _ in directory.groups)
        return directory.split == split, own_track, len(shared)

    readable = {directory: ids - directory.unreadable for directory, ids in candidates.items()}
    ranked = sorted(
        candidates,
        key=lambda one: (
            (True, len(readable[one]))
            if one in named
            else (False, len(readable[one]), fitness(one), not one.packed)
        ),
        reverse=True,
    )
    chosen: list[Directory] = []
    for directory in ranked:
        for earlier in chosen:
            shared = readable[earlier] & readable[directory]
            if _are_copies(earlier, directory, shared):
                continue
            rivals = 2 * len(shared) > len(readable[earlier]) and earlier not in named
            if rivals and fitness(directory) >= fitness(earlier):
                raise AmbiguityError(
                    f"The {split} images could be those in {earlier.path} or those in "
                    f"{directory.path}, which have the same names but differ.",
                    key_of("images", split),
                )
            break  # Its files are another version, which must not fill gaps.
        else:
            chosen.append(directory)
    folders: dict[str, Directory] = {}
    for ids in (candidates, readable):
        for directory in reversed(chosen):
            folders |= dict.fromkeys(ids[directory], directory)
    return folders


def _own(
    candidates: Candidates, split: str, track: Track, of_other_splits: Collection[str]
) -> Candidates:
    """Drop namesakes: `train/7.jpg` never stands in for `valid/7.jpg`, nor `real/` for `synth/`."""
    kept = {}
    for directory, ids in candidates.items():
        if names.track_in(*directory.parts) not in (None, track):
            ids = ids & {one for _, own, some in directory.groups if own == track for one in some}
        if directory.split not in (None, split):
            ids = {
                one
                for prefix, some in names.by_prefix(ids).items()
                for one in some
                if names.split_in(prefix) == split
                or (directory.split != "test" and one not in of_other_splits)
            }
        if ids:
            kept[directory] = ids
    return kept


def _are_copies(one: Directory, other: Directory, ids: Collection[str]) -> bool:
    """Judge by the names and sizes of some files. Resizing or converting changes nearly all."""
    sample: Sequence[str] = sorted(ids)[:: len(ids) // _FILES_COMPARED + 1]
    differing = 0
    for image_id in sample:
        ours, theirs = one.images[image_id][0], other.images[image_id][0]
        sizes = {one.size(ours), other.size(theirs)} - {None}
        differing += len(sizes) > 1
    return 2 * differing <= len(sample)
