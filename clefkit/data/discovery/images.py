"""Finds a split's list of IDs, and the folder of each image that a table or a list names.

A list is a file such as `test_ids.csv`, or ROCO's table of IDs and file names. Several folders may
hold the same IDs: copies, resized versions, or other splits that number their images alike.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, TypeAlias

from clefkit.data.discovery import names
from clefkit.data.discovery.candidates import (
    OF_ONE_SPLIT,
    AmbiguityError,
    Candidates,
    Group,
    Source,
    files_key,
    first_offers,
    searched,
)
from clefkit.data.discovery.directory import Directory, common_parts
from clefkit.data.discovery.names import TRACKS, Track
from clefkit.data.discovery.rows import Rows, divide_ids, join_tracks, tracks_by_id
from clefkit.data.discovery.table_file import Kind, TableFile
from clefkit.data.ids import in_official_order, is_image_name, without_ending

_FILES_COMPARED = 32

LabelRows: TypeAlias = Mapping[str, Sequence[Rows]]
"""The label rows of train and valid, by split."""


class Offer(NamedTuple):
    """The wanted images that one folder has."""

    folder: Directory
    source: Source
    ids: set[str]


@dataclass(frozen=True, kw_only=True)
class SplitImages:
    ids: dict[str, Track] = field(default_factory=dict)
    """The split's images in official order, whether or not they have a file, and their tracks."""
    folders: dict[str, Directory] = field(default_factory=dict)
    """The folder of each image that has a file, also of the unlisted ones."""
    lists: Sequence[Rows] = ()
    """The tables or lists that gave the IDs."""
    unlisted: Sequence[str] = ()
    """The IDs of images in the split's folders that no table or list has."""
    file_names: Mapping[str, str] = field(default_factory=dict)
    """Each ID's file name, in a data set whose files are not named by their IDs."""
    doubts: Sequence[str] = ()
    """Warnings about files that were not taken."""

    @property
    def folder_paths(self) -> list[Path]:
        return [folder.path for folder in dict.fromkeys(self.folders.values())]

    @property
    def faults(self) -> list[str]:
        """The faults in the lists of IDs."""
        return [fault for rows in self.lists if rows.kind == "ids" for fault in rows.faults]

    @property
    def listed_in(self) -> str:
        return " and ".join(dict.fromkeys(rows.file.path.name for rows in self.lists))

    def paths(self, ids: Iterable[str]) -> dict[str, list[Path]]:
        """Return the files of each ID that has any. Packed images are unpacked now."""
        found = {}
        for image_id in ids:
            if folder := self.folders.get(image_id):
                file_name = self.file_names.get(image_id)
                found[image_id] = [
                    (folder.image_folder if is_image_name(name) else folder.path) / name
                    for name in ([file_name] if file_name else folder.images[image_id])
                ]
        return found


@dataclass(frozen=True)
class ImageFinder:
    candidates: Candidates
    labelled: LabelRows

    def train_or_valid(self, split: str, tracks: Sequence[Track]) -> SplitImages:
        """Return the images of the split's tables, else of its list, else of its folders."""
        taken = ids_of(*self.labelled.values())
        if lists := self.labelled[split] or self.id_lists(split, tracks, taken):
            return self.listed(split, lists)
        # Unlabelled images serve only to be counted, and to check the IDs of a prediction file.
        folders = self.candidates.layout_folders(split) or self.candidates.listing.directories
        return self._in_folders(folders, split, tracks, taken)

    def id_lists(self, split: str, tracks: Sequence[Track], others: Collection[str]) -> list[Rows]:
        """Return the split's lists. A table of file names loses the other splits' IDs, `others`."""
        return join_tracks(rows for track in tracks for rows in self._lists(split, track, others))

    def listed(self, split: str, lists: Sequence[Rows]) -> SplitImages:
        """Locate the images that `lists` name, and note the unlisted ones in the same folders."""
        ids = {image_id: track for rows in lists for image_id, track in rows.tracks.items()}
        others = ids_of(*(tables for other, tables in self.labelled.items() if other != split))
        file_names = self._file_names(split, lists[0])
        stems = {image_id: without_ending(name) for image_id, name in file_names.items()}
        folders: dict[str, Directory] = {}
        for rows in lists:
            for track in dict.fromkeys(rows.tracks.values()):
                own = {key: stems.get(key, key) for key, its in rows.tracks.items() if its == track}
                found = self._locate(split, track, set(own.values()), rows.file, others)
                folders |= {key: found[stem] for key, stem in own.items() if stem in found}
        taken = others | self._renamed_in_other_splits(split)
        taken |= {stems.get(image_id, image_id) for image_id in ids}
        if split == "train":
            with suppress(AmbiguityError):  # The test split reports it.
                taken |= ids_of(self.id_lists("test", TRACKS, taken))
        rest = self._in_folders(dict.fromkeys(folders.values()), split, set(ids.values()), taken)
        return SplitImages(
            ids=ids,
            folders=rest.folders | folders,
            lists=lists,
            unlisted=list(rest.ids),
            file_names={
                key: name if name in (files := folders[key].images[stems[key]]) else files[0]
                for key, name in file_names.items()
                if key in folders
            },
        )

    def tables_of_split(self, kind: Kind, split: str) -> list[TableFile]:
        """Search for the tables of a kind whose path or IDs name the split."""
        files = (file for file in self.candidates.listing.tables if kind in file.kinds)
        return [
            file for file in files if (names.split_in(*file.parts) or file.split_of_ids) == split
        ]

    def _lists(self, split: str, track: Track, others: Collection[str]) -> list[Rows]:
        """Return the lists of one track: all the stated ones, or else one."""
        candidates = self.candidates

        def groups() -> Iterator[Group[tuple[TableFile, Kind]]]:
            yield _read_as("ids", candidates.stated_tables("ids", split))
            named = _read_as("ids", candidates.layout_tables("ids", split))
            yield named or _read_as("file_names", candidates.layout_tables("file_names", split))
            # No file that lies beside a layout's folders may change their split.
            if not (candidates.follows_layout and candidates.layout_folders(split)):
                for kind in ("ids", "file_names"):
                    yield _read_as(kind, searched(self.tables_of_split(kind, split)))

        def check(table: tuple[TableFile, Kind], source: Source) -> Rows | None:
            file, kind = table
            ids = [key for key in file.ids(kind) if kind == "ids" or key not in others]
            is_trusted = source == "stated" or (source == "layout" and candidates.follows_layout)
            if not is_trusted and any(own not in (split, None) for own, _ in divide_ids(ids)):
                return None  # Such as a `test.txt` that a team held out from train.
            all_tracks = tracks_by_id(ids, file.parts)
            tracks = {key: track for key in ids if all_tracks[key] == track}
            # A list with no readable row is kept, so that its faults are reported.
            return Rows(file, kind, source, tracks) if tracks or not ids else None

        offers = first_offers(groups(), check)
        if not any(rows.source == "search" for rows in offers):
            return offers
        for other in offers[1:]:
            if other.tracks != offers[0].tracks:
                raise AmbiguityError(
                    f"Two lists that differ could be the {split} IDs: {offers[0].file.path} and "
                    f"{other.file.path}.",
                    "test_ids",
                    ["search"],
                )
        return offers[:1]

    def _renamed_in_other_splits(self, split: str) -> set[str]:
        """Return the images that other splits' tables of labels list under IDs of their own."""
        lists = (tables for other, tables in self.labelled.items() if other != split)
        files = (rows.file for tables in lists for rows in tables if rows.file.renames_images)
        return {without_ending(name) for file in files for name in file.file_names.values()}

    def _file_names(self, split: str, rows: Rows) -> dict[str, str]:
        """Return each image's file name, from the layout's table, `rows` or a table beside it."""
        table = rows.file
        files = list(self.candidates.layout_tables("file_names", split))
        has_room = rows.kind != "file_names" and rows.table.shape.width > 2
        if not files and has_room and table.renames_images:
            return table.file_names
        if not files and not self.candidates.follows_layout:
            found = self.tables_of_split("file_names", split)
            files = [file for file in found if file.directory.path == table.directory.path]
        return files[0].file_names if files else {}

    def _locate(
        self, split: str, track: Track, wanted: set[str], table: TableFile, others: set[str]
    ) -> dict[str, Directory]:
        """Return the folder of each wanted image. `others` are the other splits' IDs."""
        candidates = self.candidates

        def groups() -> Iterator[Group[Directory]]:
            if stated := candidates.stated_folders(split):
                yield stated
                return  # A stated folder that lacks the images is the user's to mend.
            yield candidates.stated_folders()
            named = candidates.layout_folders(split)
            if any(wanted <= folder.images.keys() for folder in named):
                yield named
            folders = candidates.listing.directories
            if any(folder.has_any(wanted) for folder in named):
                # Only a folder named for the same split may complete the layout's folder.
                kept = (folder for folder in folders if not names.is_discarded(*folder.parts))
                yield searched(folder for folder in kept if folder.split == split) | named
            yield searched(folders)

        def check(folder: Directory, source: Source) -> Offer | None:
            ids = folder.images.keys() & wanted
            if ids and source not in OF_ONE_SPLIT:
                ids = _without_namesakes(ids, folder, split, track, others)
            return Offer(folder, source, ids) if ids else None

        return choose_folders(first_offers(groups(), check), split, track, table)

    def _in_folders(
        self, folders: Iterable[Directory], split: str, tracks: Collection[Track], taken: set[str]
    ) -> SplitImages:
        """Return the images that are not `taken`, and whose ID or folder puts them in `split`."""
        named = self.candidates.layout_folders(split) | self.candidates.stated_folders(split)
        found: dict[str, tuple[Track, Directory]] = {}
        for folder in folders:
            is_split_folder = folder.split == split or folder in named
            for prefix, track, ids in folder.groups:
                id_split = names.split_in(prefix)
                in_split = (id_split or folder.split or "train") == split
                if track in tracks and (in_split or (is_split_folder and id_split != "test")):
                    for image_id in set(ids) - taken:
                        found.setdefault(image_id, (track, folder))
        return SplitImages(
            ids={image_id: found[image_id][0] for image_id in in_official_order(found)},
            folders={image_id: folder for image_id, (_, folder) in found.items()},
        )


def choose_folders(
    offers: Sequence[Offer], split: str, track: Track, table: TableFile | None = None
) -> dict[str, Directory]:
    """Take each image from the fullest folder that has it, the layout's folders first.

    A later folder fills the gaps of an earlier one only if their common files are copies.
    """
    readable = {offer.folder: offer.ids - offer.folder.unreadable for offer in offers}

    def affinity(offer: Offer) -> tuple[bool, bool, int]:
        """Rank a folder by its split, then its track, then its nearness to the table."""
        folder, is_found = offer.folder, offer.source != "stated"
        shared = common_parts([folder, table.directory]) if table and is_found else ()
        return folder.split == split, any(track == own for _, own, _ in folder.groups), len(shared)

    def rank(offer: Offer) -> tuple[object, ...]:
        if offer.source == "layout":
            return True, len(readable[offer.folder])
        return False, len(readable[offer.folder]), affinity(offer), not offer.folder.packed

    chosen: list[Offer] = []
    for offer in sorted(offers, key=rank, reverse=True):
        for earlier in chosen:
            shared = readable[earlier.folder] & readable[offer.folder]
            if _are_copies(earlier.folder, offer.folder, shared):
                continue
            is_rival = earlier.source != "layout" and affinity(offer) >= affinity(earlier)
            if is_rival and 2 * len(shared) > len(readable[earlier.folder]):
                raise AmbiguityError(
                    f"The {split} images could be those in {earlier.folder.path} or those in "
                    f"{offer.folder.path}, which have the same names but differ.",
                    files_key("images", split),
                    [rival.source for rival in offers],
                )
            break  # It holds another version of the images, so it must not fill gaps.
        else:
            chosen.append(offer)
    # The last write wins: a readable file, in the best folder.
    folders = {key: offer.folder for offer in reversed(chosen) for key in offer.ids}
    for offer in reversed(chosen):
        folders |= dict.fromkeys(readable[offer.folder], offer.folder)
    return folders


def ids_of(*splits: Sequence[Rows]) -> set[str]:
    return {image_id for tables in splits for rows in tables for image_id in rows.tracks}


def _read_as(kind: Kind, group: Group[TableFile]) -> Group[tuple[TableFile, Kind]]:
    return {(file, kind): source for file, source in group.items()}


def _without_namesakes(
    ids: set[str], folder: Directory, split: str, track: Track, others: Collection[str]
) -> set[str]:
    """Drop other splits' and tracks' images: `train/7.jpg` is not `valid/7.jpg`."""
    if names.track_in(*folder.parts) not in (None, track):
        ids = ids & folder.ids_in(track)
    if folder.split in (None, split):
        return ids
    return {
        image_id
        for prefix, group in names.by_prefix(ids).items()
        for image_id in group
        if names.split_in(prefix) == split or (folder.split != "test" and image_id not in others)
    }


def _are_copies(first: Directory, second: Directory, ids: Collection[str]) -> bool:
    """Compare the sizes of a sample of files. Resizing or converting changes nearly all sizes."""
    sample = sorted(ids)[:: len(ids) // _FILES_COMPARED + 1]
    differing = 0
    for image_id in sample:
        sizes = {folder.size(folder.images[image_id][0]) for folder in (first, second)}
        differing += len(sizes - {None}) > 1
    return 2 * differing <= len(sample)
