"""Finds the lists of a split's IDs, which give the official order and the images to expect.

A list is a file such as `test_ids.csv`, or ROCO's table of IDs and file names. A stated list
wins, then the layout's, then one whose path or IDs name the split.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from clefkit.data.discovery import names
from clefkit.data.discovery.layouts import LayoutFiles
from clefkit.data.discovery.listing import Listing
from clefkit.data.discovery.names import Track
from clefkit.data.discovery.rows import divide_ids, tracks_by_id
from clefkit.data.discovery.stated import AmbiguityError, StatedFiles
from clefkit.data.discovery.table_file import Kind, TableFile
from clefkit.data.tables.lookups import attributions
from clefkit.data.tables.reader import gold_faults


@dataclass(frozen=True)
class IdList:
    file: TableFile
    tracks: dict[str, Track]
    """The track of each ID, in the list's order."""
    faults: Sequence[str] = ()


@dataclass(frozen=True)
class IdListFinder:
    listing: Listing
    stated: StatedFiles
    layout: LayoutFiles
    follows_layout: bool

    def lists(self, split: str, tracks: Sequence[Track], others: Collection[str]) -> list[IdList]:
        """Return the split's lists. A table of file names loses the other splits' IDs, `others`."""
        chosen: dict[TableFile, tuple[IdList, list[Track]]] = {}
        for track in tracks:
            for listed in self._choose(split, track, others):
                chosen.setdefault(listed.file, (listed, []))[1].append(track)
        return [_keep_tracks(listed, wanted) for listed, wanted in chosen.values()]

    def layout_tracks(self) -> list[Track]:
        """Return the tracks among the test images that the layout names."""
        if named := self._in_layout("test", ()):
            return list(dict.fromkeys(named[0].tracks.values()))
        folders = self.layout.image_folders("test")
        return list(dict.fromkeys(track for one in folders for _, track, _ in one.groups))

    def file_names(self, split: str, table: TableFile) -> dict[str, str]:
        """Return each image's file name, where a table beside the labels gives one."""
        if named := self.layout.table("file_names", split):
            return named.cells().pairs()
        found = [] if self.follows_layout else self._found("file_names", split)
        beside = [file for file in found if file.directory.path == table.directory.path]
        return beside[0].cells().pairs() if beside else {}

    def attributed(self, track: Track, found: Collection[str]) -> list[str]:
        """Return the test IDs in each table of attributions that has one of the `found` images."""
        files = self._found("attribution", "test") if found else []
        subsets = (divide_ids(attributions(file.cells()), file.parts) for file in files)
        listed = (one.get(("test", track), []) for one in subsets)
        return [key for ids in listed if any(one in found for one in ids) for key in ids]

    def _choose(self, split: str, track: Track, others: Collection[str]) -> list[IdList]:
        def with_track(lists: Sequence[IdList]) -> list[IdList]:
            # A list with no readable row is kept, so that its faults are reported.
            return [one for one in lists if track in one.tracks.values() or not one.tracks]

        stated = with_track([_id_list(file) for file in self.stated.tables("ids", split)])
        named = with_track(self._in_layout(split, others))
        if named := stated or (named if self.follows_layout else _only_of_split(named, split)):
            return named
        if self.follows_layout and self.layout.image_folders(split):
            return []
        found = [_id_list(file) for file in self._found("ids", split)]
        found = with_track(_only_of_split(found, split))
        if not found:
            tables = self._found("file_names", split)
            found = with_track([_list_of_file_names(file, others) for file in tables])
        for other in found[1:]:
            if _keep_tracks(other, [track]).tracks != _keep_tracks(found[0], [track]).tracks:
                raise AmbiguityError(
                    f"Two lists that differ could be the {split} IDs: {found[0].file.path} and "
                    f"{other.file.path}.",
                    "test_ids",
                )
        return found[:1]

    def _in_layout(self, split: str, others: Collection[str]) -> list[IdList]:
        if file := self.layout.table("ids", split):
            return [_id_list(file)]
        file = self.layout.table("file_names", split)
        return [_list_of_file_names(file, others)] if file else []

    def _found(self, kind: Kind, split: str) -> list[TableFile]:
        tables = (one for one in self.listing.tables if kind in one.kinds)
        return [one for one in tables if (names.split_in(*one.parts) or one.split_of_ids) == split]


def _only_of_split(lists: Sequence[IdList], split: str) -> list[IdList]:
    """Drop lists whose IDs name another split, such as a `test.txt` held out from train."""
    return [
        one for one in lists if all(named in (split, None) for named, _ in divide_ids(one.tracks))
    ]


def _id_list(file: TableFile) -> IdList:
    table = file.read("ids")
    return IdList(file, tracks_by_id(table.labels, file.parts), gold_faults(table, ids_only=True))


def _list_of_file_names(file: TableFile, others: Collection[str]) -> IdList:
    ids = [image_id for image_id in file.cells().pairs() if image_id and image_id not in others]
    return IdList(file, tracks_by_id(ids, file.parts))


def _keep_tracks(listed: IdList, tracks: Collection[Track]) -> IdList:
    return replace(listed, tracks={key: one for key, one in listed.tracks.items() if one in tracks})
