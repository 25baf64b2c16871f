"""Gathers each split's IDs, in official order, and the folder of each image.

Train and valid take their IDs from their label tables. Test takes them from a list of IDs or, for
a track that has no list, from the image files that look like test images.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TypeAlias

from clefkit.data.discovery import names
from clefkit.data.discovery.directory import Directory
from clefkit.data.discovery.id_lists import IdList, IdListFinder
from clefkit.data.discovery.image_finder import ImageFinder
from clefkit.data.discovery.names import TRACKS, Track
from clefkit.data.discovery.rows import Rows
from clefkit.data.discovery.stated import AmbiguityError
from clefkit.data.discovery.strays import StrayFinder
from clefkit.data.discovery.unlisted import UnlistedImageFinder
from clefkit.data.ids import first_few, in_official_order, is_image_name, without_ending

LabelRows: TypeAlias = Mapping[str, Sequence[Rows]]
"""The label rows of train and valid, by split."""


@dataclass(frozen=True, kw_only=True)
class SplitImages:
    ids: dict[str, Track] = field(default_factory=dict)
    """The split's images in official order, whether or not they have a file, and their tracks."""
    folders: dict[str, Directory] = field(default_factory=dict)
    """The folder of each image that has a file, also of the unlisted ones."""
    lists: Sequence[Rows | IdList] = ()
    """The tables or lists that gave the IDs."""
    unlisted: Sequence[str] = ()
    """The IDs of images in the split's folders that no table or list has."""
    file_names: Mapping[str, str] = field(default_factory=dict)
    """Each ID's file name, in a data set whose files are not named by their IDs."""

    @property
    def folder_paths(self) -> list[Path]:
        """The folders that hold the images."""
        return [directory.path for directory in dict.fromkeys(self.folders.values())]

    @property
    def faults(self) -> list[str]:
        """The faults in the lists of IDs."""
        return [fault for one in self.lists if isinstance(one, IdList) for fault in one.faults]

    @property
    def listed_in(self) -> str:
        return " and ".join(dict.fromkeys(one.file.path.name for one in self.lists))

    def paths(self, ids: Iterable[str]) -> dict[str, list[Path]]:
        """Return the files of each ID that has any. Packed images are unpacked now."""
        found = {}
        for image_id in ids:
            if directory := self.folders.get(image_id):
                file_name = self.file_names.get(image_id)
                found[image_id] = [
                    (directory.image_folder if is_image_name(name) else directory.path) / name
                    for name in ([file_name] if file_name else directory.images[image_id])
                ]
        return found


@dataclass(frozen=True)
class SplitFinder:
    images: ImageFinder
    lists: IdListFinder
    doubts: dict[str, None]

    def train_or_valid(self, split: str, tracks: Sequence[Track], tables: LabelRows) -> SplitImages:
        if rows := tables[split]:
            return self._listed(split, rows, tables)
        taken = _ids(tables.values())
        if lists := self.lists.lists(split, tracks, taken):
            return self._listed(split, lists, tables)
        # Unlabelled images serve only to be counted, and to check the IDs of a prediction file.
        folders = self.images.layout.image_folders(split) or self.images.listing.directories
        return self._in_folders(folders, split, tracks, taken)

    def test(self, tracks: Sequence[Track], labelled: LabelRows) -> SplitImages:
        taken = _ids(labelled.values())
        lists = self.lists.lists("test", tracks, taken)
        listed = self._listed("test", lists, labelled) if lists else SplitImages()
        finder = UnlistedImageFinder(self.images, taken, self.lists.follows_layout)
        ids: dict[str, Track] = {}
        folders = dict(listed.folders)
        stray_finder = StrayFinder(taken, partial(self._labelled_folders, labelled))
        strays: set[str] = set()
        for track in tracks:
            if track not in listed.ids.values():
                found = finder.locate(track)
                strays |= stray_finder.among(found)
                found = {key: directory for key, directory in found.items() if key not in strays}
                if repeated := ids.keys() & found:
                    both = f"Both tracks have a test image with the ID {min(repeated)}."
                    raise AmbiguityError(both, "test_images")
                ids |= dict.fromkeys([*found, *self.lists.attributed(track, found)], track)
                folders |= found
            files = {without_ending(name) for name in listed.file_names.values()}
            for directory, others in finder.others(track, folders.keys() | files | strays).items():
                self.doubts[
                    f"Not taken as test images: {len(others):,} in {directory.path}, such as "
                    f"{min(others)}. If they are test images, name every folder of test images in "
                    "clefkit.toml, under [files] as test_images."
                ] = None
        if strays := strays | stray_finder.beside(folders):
            self.doubts[
                "Files among the test images that are labelled images, copies or named unlike the "
                f"rest do not get a row: {first_few(in_official_order(strays))}. If they are test "
                "images, list all test IDs in a file test_ids.csv."
            ] = None
        return SplitImages(
            ids=listed.ids | {image_id: ids[image_id] for image_id in in_official_order(ids)},
            folders=folders,
            lists=lists,
            unlisted=[image_id for image_id in listed.unlisted if image_id not in ids],
            file_names=listed.file_names,
        )

    def _labelled_folders(self, labelled: LabelRows) -> list[Mapping[str, Directory]]:
        folders: list[Mapping[str, Directory]] = []
        for split, rows in labelled.items():
            with suppress(AmbiguityError):  # Validating a submission needs no labelled images.
                folders += [self._listed(split, rows, labelled).folders] if rows else []
        return folders

    def _listed(
        self, split: str, tables: Sequence[Rows | IdList], labelled: LabelRows
    ) -> SplitImages:
        """Locate the images that `tables` list, and note the unlisted ones in the same folders."""
        ids = {image_id: track for rows in tables for image_id, track in rows.tracks.items()}
        others = _ids(rows for other, rows in labelled.items() if other != split)
        file_names = self.lists.file_names(split, tables[0].file)
        stems = {image_id: without_ending(name) for image_id, name in file_names.items()}
        folders: dict[str, Directory] = {}
        for rows in tables:
            for track in dict.fromkeys(rows.tracks.values()):
                own = {key: stems.get(key, key) for key, one in rows.tracks.items() if one == track}
                found = self.images.locate(split, track, own.values(), rows.file.directory, others)
                folders |= {key: found[stem] for key, stem in own.items() if stem in found}
        taken = others | {stems.get(image_id, image_id) for image_id in ids}
        if split == "train":
            taken |= _ids([self.lists.lists("test", TRACKS, taken)])
        rest = self._in_folders(dict.fromkeys(folders.values()), split, set(ids.values()), taken)
        return SplitImages(
            ids=ids,
            folders=rest.folders | folders,
            lists=tables,
            unlisted=list(rest.ids),
            file_names={
                key: name if name in (files := folders[key].images[stems[key]]) else files[0]
                for key, name in file_names.items()
                if key in folders
            },
        )

    def _in_folders(
        self, folders: Iterable[Directory], split: str, tracks: Collection[Track], taken: set[str]
    ) -> SplitImages:
        """Return the images that are not `taken`, and whose ID or folder puts them in `split`."""
        named = self.images.layout.image_folders(split) + self.images.stated.image_folders(split)
        found: dict[str, tuple[Track, Directory]] = {}
        for directory in folders:
            is_split_folder = directory.split == split or directory in named
            for prefix, track, ids in directory.groups:
                id_split = names.split_in(prefix)
                in_split = (id_split or directory.split or "train") == split
                if track in tracks and (in_split or (is_split_folder and id_split != "test")):
                    for image_id in set(ids) - taken:
                        found.setdefault(image_id, (track, directory))
        return SplitImages(
            ids={image_id: found[image_id][0] for image_id in in_official_order(found)},
            folders={image_id: directory for image_id, (_, directory) in found.items()},
        )


def _ids(splits: Iterable[Sequence[Rows | IdList]]) -> set[str]:
    return {image_id for tables in splits for rows in tables for image_id in rows.tracks}
