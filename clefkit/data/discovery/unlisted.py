"""Gathers the test split: from its list of IDs or, for a track with no list, from its files.

The IDs of train and valid show what this data set's IDs look like. That rules out other data
sets' images, and strays such as plots and copies.
"""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations, takewhile
from pathlib import Path

from clefkit.data.discovery import names
from clefkit.data.discovery.candidates import (
    OF_ONE_SPLIT,
    AmbiguityError,
    Group,
    Source,
    first_offers,
    searched,
)
from clefkit.data.discovery.directory import Directory
from clefkit.data.discovery.images import ImageFinder, Offer, SplitImages, choose_folders, ids_of
from clefkit.data.discovery.names import Track
from clefkit.data.discovery.rows import divide_ids, tracks_by_id
from clefkit.data.ids import first_few, in_official_order, without_ending
from clefkit.data.tables.lookups import attributions

_FILES_COMPARED = 8


@dataclass(frozen=True)
class TestFinder(ImageFinder):
    def test(self, tracks: Sequence[Track]) -> SplitImages:
        """Return the listed test images, and after them those of the tracks with no list."""
        lists = self.id_lists("test", tracks, self._labelled_ids)
        listed = self.listed("test", lists) if lists else SplitImages()
        renamed = {without_ending(name) for name in listed.file_names.values()}
        ids: dict[str, Track] = {}
        folders = dict(listed.folders)
        doubts: list[str] = []
        strays: set[str] = set()
        for track in tracks:
            if track not in listed.ids.values():
                offers = self._unlisted_offers(track)
                found = choose_folders(offers, "test", track)
                strays |= self._strays_among(found)
                found = {key: folder for key, folder in found.items() if key not in strays}
                if repeated := ids.keys() & found:
                    both = f"Both tracks have a test image with the ID {min(repeated)}."
                    raise AmbiguityError(both, "test_images", [offer.source for offer in offers])
                ids |= dict.fromkeys([*found, *self._attributed(track, found)], track)
                folders |= found
            doubts += self._not_taken(track, folders.keys() | renamed | strays)
        if strays := strays | self._strays_beside(folders):
            doubts.append(
                "Files among the test images that are labelled images, copies or named unlike the "
                f"rest do not get a row: {first_few(in_official_order(strays))}. If they are test "
                "images, list all test IDs in a file test_ids.csv."
            )
        return SplitImages(
            ids=listed.ids | {image_id: ids[image_id] for image_id in in_official_order(ids)},
            folders=folders,
            lists=lists,
            unlisted=[image_id for image_id in listed.unlisted if image_id not in ids],
            file_names=listed.file_names,
            doubts=doubts,
        )

    def layout_tracks(self) -> list[Track]:
        """Return the tracks among the test images that the layout names."""
        for kind in ("ids", "file_names"):
            for file in self.candidates.layout_tables(kind, "test"):
                return list(dict.fromkeys(tracks_by_id(file.ids(kind), file.parts).values()))
        folders = self.candidates.layout_folders("test")
        return list(dict.fromkeys(track for folder in folders for _, track, _ in folder.groups))

    def _unlisted_offers(self, track: Track) -> list[Offer]:
        """Return the folders that are parts of the test split, or copies of a part."""
        candidates = self.candidates

        def groups() -> Iterator[Group[Directory]]:
            if stated := candidates.stated_folders("test"):
                yield stated
                return  # A stated folder that lacks the images is the user's to mend.
            yield candidates.stated_folders()
            named = candidates.layout_folders("test")
            found = self._with_test_images(candidates.listing.directories, track)
            alike = [folder for folder, ids in found.items() if self._is_of_this_data_set(ids)]
            own = [folder.path for folder in named if folder.ids_in(track)]
            if candidates.follows_layout and own:
                # Only a folder inside the layout's may complete it.
                inside = (folder for folder in alike if any(map(folder.path.is_relative_to, own)))
                kept = (folder for folder in inside if not names.is_discarded(*folder.parts))
                yield searched(kept) | named
                return
            yield searched(alike)
            yield named
            if not candidates.follows_layout:
                yield searched(self._unlike_the_labelled(found))

        def check(folder: Directory, source: Source) -> Offer | None:
            if source == "layout" and candidates.follows_layout:
                ids = folder.ids_in(track)  # Labelled images here are reported as strays.
            elif source in OF_ONE_SPLIT:  # It may hold train and valid too.
                ids = folder.ids_in(track) - self._surely_labelled
            else:
                ids = self._test_ids_in(folder, track)
            return Offer(folder, source, ids) if ids else None

        offers = first_offers(groups(), check)
        for (first, _, ours), (second, _, theirs) in combinations(offers, 2):
            if ours & theirs and not any(offer.ids >= ours | theirs for offer in offers):
                raise AmbiguityError(
                    f"The test images are in several places that disagree: {first.path} has "
                    f"{min(ours - theirs)}, and {second.path} has {min(theirs - ours)}.",
                    "test_images",
                    [offer.source for offer in offers],
                )
        return offers

    def _test_ids_in(self, folder: Directory, track: Track) -> set[str]:
        """Return the IDs of a folder's images whose ID or folder says test."""
        found: set[str] = set()
        for prefix, own_track, ids in folder.groups:
            split = names.split_in(prefix)
            if own_track != track or "test" not in (split, folder.split):
                continue
            if folder.split == "test" and split in (None, "test"):
                found.update(ids)
            elif folder.split == "test" or self._is_of_this_data_set(ids[:1]):
                found |= set(ids) - self._labelled_ids
        return found

    def _with_test_images(
        self, folders: Sequence[Directory], track: Track
    ) -> dict[Directory, set[str]]:
        return {folder: ids for folder in folders if (ids := self._test_ids_in(folder, track))}

    def _unlike_the_labelled(self, found: Mapping[Directory, set[str]]) -> Collection[Directory]:
        """Return the folders that may be the test split, though their IDs look different."""

        def test_root(folder: Directory) -> tuple[str, ...]:
            splits = [names.split_in(name) for name in folder.parts]
            return folder.parts[: splits.index("test") + 1]

        # If the labelled IDs name their split, test IDs that do too belong to another data set.
        if self._surely_labelled:
            found = {folder: ids for folder, ids in found.items() if not names.split_in(min(ids))}
        for first, second in combinations(found, 2):
            # Nothing shows that two test folders with disjoint IDs form one split.
            if test_root(first) != test_root(second) and found[first].isdisjoint(found[second]):
                raise AmbiguityError(
                    f"The test images could be those in {first.path} or those in {second.path}.",
                    "test_images",
                    ["search"],
                )
        return found

    def _attributed(self, track: Track, found: Collection[str]) -> Iterator[str]:
        """Yield the test IDs in each table of attributions that has one of the `found` images."""
        for file in self.tables_of_split("attribution", "test") if found else ():
            ids = divide_ids(attributions(file.cells()), file.parts).get(("test", track), [])
            if any(image_id in found for image_id in ids):
                yield from ids

    def _not_taken(self, track: Track, taken: Collection[str]) -> Iterator[str]:
        """Yield a warning for each folder with further images that look like test images."""
        listing = self.candidates.listing
        for folder, ids in self._with_test_images(listing.all_directories, track).items():
            rest = ids.difference(taken)
            if rest and (folder in listing.directories or self._is_of_this_data_set(rest)):
                yield (
                    f"Not taken as test images: {len(rest):,} in {folder.path}, such as "
                    f"{min(rest)}. If they are test images, name every folder of test images in "
                    "clefkit.toml, under [files] as test_images."
                )

    def _strays_among(self, found: Mapping[str, Directory]) -> set[str]:
        """Return the IDs of the images that belong to another split, or only repeat a file."""
        # File managers add words or a number to a copy's name, as in `x copy` and `x (1)`.
        strays = self._labelled_among(found) | {
            image_id
            for image_id in found
            for original in re.split(r"[ ()]+", image_id)
            if original != image_id and self._repeats(found, image_id, original)
        }
        return strays | self._named_unlike_the_rest(found.keys() - strays)

    def _strays_beside(self, found: Mapping[str, Directory]) -> set[str]:
        """Return the labelled IDs that are in the test images' own folders, and were not taken."""
        folders = {folder for folder in found.values() if folder.split == "test"}
        return {
            image_id
            for folder in folders
            for image_id in (folder.images.keys() - found.keys()) & self._labelled_ids
            if all(split.get(image_id) not in folders for split in self._labelled_folders)
        }

    def _labelled_among(self, found: Mapping[str, Directory]) -> set[str]:
        """Return the IDs of the files that are images of train or valid."""
        shared = found.keys() & self._labelled_ids
        named = {image_id for image_id in shared if names.split_in(image_id) in ("train", "valid")}
        unsure = in_official_order(shared - named)

        def is_copy(image_id: str) -> bool:
            return self._repeats(found, image_id, image_id)

        if sum(not is_copy(image_id) for image_id in unsure[:_FILES_COMPARED]) > 1:
            # Each split numbers its own images, so only those after the last test image stray.
            return named | set(takewhile(is_copy, reversed(unsure)))
        copies = set(filter(is_copy, unsure))
        return named | (copies if len(copies) < len(found) else set())

    def _named_unlike_the_rest(self, ids: Collection[str]) -> set[str]:
        """Where the labelled IDs and most test IDs follow one pattern, return the other IDs."""
        if len(self._labelled_groups) > names.MOST_ID_PREFIXES:
            return set()
        odd = {
            image_id
            for prefix, group in names.by_prefix(ids).items()
            if names.data_set_of(prefix) not in self._data_sets
            or names.split_in(prefix) in ("train", "valid")
            for image_id in group
        }
        return odd if 2 * len(odd) < len(ids) else set()

    def _repeats(self, found: Mapping[str, Directory], image_id: str, original: str) -> bool:
        """Say whether a test file shows the same picture as another file, of the ID `original`."""
        from clefkit.data.duplicates import are_copies  # Most scoring needs no NumPy.

        splits = self._labelled_folders if original in self._labelled_ids else []
        return any(
            are_copies(_file(found[image_id], image_id), _file(split[original], original))
            for split in ([*splits, found] if original != image_id else splits)
            if original in split and original in split[original].images
        )

    def _is_of_this_data_set(self, ids: Collection[str]) -> bool:
        """Say whether any ID looks like the labelled ones, unlike a plot's or another year's."""
        known = self._data_sets
        return not known or not known.isdisjoint(map(names.data_set_of, names.by_prefix(ids)))

    @cached_property
    def _labelled_ids(self) -> set[str]:
        return ids_of(*self.labelled.values())

    @cached_property
    def _labelled_groups(self) -> dict[str, list[str]]:
        return names.by_prefix(self._labelled_ids)

    @cached_property
    def _surely_labelled(self) -> set[str]:
        """The labelled IDs that name their split, so that no test image can share them."""
        groups = self._labelled_groups.items()
        return {image_id for prefix, ids in groups if names.split_in(prefix) for image_id in ids}

    @cached_property
    def _data_sets(self) -> set[tuple[str, ...]]:
        return set(map(names.data_set_of, self._labelled_groups))

    @cached_property
    def _labelled_folders(self) -> list[Mapping[str, Directory]]:
        """The folder of each image of train, and of valid."""
        folders: list[Mapping[str, Directory]] = []
        for split, tables in self.labelled.items():
            with suppress(AmbiguityError):  # Validating a submission needs no labelled images.
                folders += [self.listed(split, tables).folders] if tables else []
        return folders


def _file(folder: Directory, image_id: str) -> Path:
    name = folder.images[image_id][0]
    return folder.unpack([name]) / name
