"""Finds the lists of a split's IDs, which give the official order and what must be there."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from clefkit.data.discovery import names
from clefkit.data.discovery.ambiguity import AmbiguityError
from clefkit.data.discovery.layouts import LayoutFiles
from clefkit.data.discovery.listing import Listing
from clefkit.data.discovery.names import Track
from clefkit.data.discovery.rows import divide_ids
from clefkit.data.discovery.stated import StatedFiles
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
class ListFinder:
    listing: Listing
    stated: StatedFiles
    layout: LayoutFiles
    follows_layout: bool

    def lists(self, split: str, tracks: Sequence[Track], others: Collection[str]) -> list[IdList]:
        """`others` are the IDs of the other splits, which one table of file names may have too."""
        chosen: dict[TableFile, tuple[IdList, list[Track]]] = {}
        for track in tracks:
            for one in self._choose(split, track, others):
                chosen.setdefault(one.file, (one, []))[1].append(track)
        return [_of_tracks(one, own) for one, own in chosen.values()]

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
        for file in () if self.follows_layout else self._found("file_names", split):
            if file.directory.path == table.directory.path:
                return file.cells().pairs()
        return {}

    def attributed(self, track: Track, found: Collection[str]) -> list[str]:
        """Return the IDs in the test split's own table of attributions, as it lists its images."""
        files = self._found("attribution", "test") if found else []
        subsets = (divide_ids(attributions(file.cells()), file.parts) for file in files)
        listed = (one.get(("test", track), []) for one in subsets)
        return [key for ids in listed if any(one in found for one in ids) for key in ids]

    def _choose(self, split: str, track: Track, others: Collection[str]) -> list[IdList]:
        def having(lists: Sequence[IdList]) -> list[IdList]:
            # A list with no readable row is kept, so that its faults are reported.
            return [one for one in lists if track in one.tracks.values() or not one.tracks]

        stated = having([_id_list(file) for file in self.stated.tables("ids", split)])
        named = having(self._in_layout(split, others))
        if named := stated or (named if self.follows_layout else _of_split(named, split)):
            return named
        if self.follows_layout and self.layout.image_folders(split):
            return []
        found = having(_of_split([_id_list(file) for file in self._found("ids", split)], split))
        found = found or having([_mapped(one, others) for one in self._found("file_names", split)])
        for other in found[1:]:
            if _of_tracks(other, [track]).tracks != _of_tracks(found[0], [track]).tracks:
                raise AmbiguityError(
                    f"Two lists that differ could be the {split} IDs: {found[0].file.path} and "
                    f"{other.file.path}.",
                    "test_ids",
                )
        return found[:1]

    def _in_layout(self, split: str, others: Collection[str]) -> list[IdList]:
        if file := self.layout.table("ids", split):
            return [_id_list(file)]
        return [_mapped(file, others)] if (file := self.layout.table("file_names", split)) else []

    def _found(self, kind: Kind, split: str) -> list[TableFile]:
        tables = (one for one in self.listing.tables if kind in one.kinds)
        return [one for one in tables if (names.split_in(*one.parts) or one.split_of_ids) == split]


def _of_split(lists: Sequence[IdList], split: str) -> list[IdList]:
    """A team's `test.txt` of training IDs is its own hold-out, and not the test split."""
    return [
        one for one in lists if all(said in (split, None) for said, _ in divide_ids(one.tracks))
    ]


def _id_list(file: TableFile) -> IdList:
    table = file.read("ids")
    return IdList(file, _with_tracks(list(table.labels), file), gold_faults(table, ids_only=True))


def _mapped(file: TableFile, others: Collection[str]) -> IdList:
    ids = [image_id for image_id in file.cells().pairs() if image_id and image_id not in others]
    return IdList(file, _with_tracks(ids, file))


def _with_tracks(ids: Sequence[str], file: TableFile) -> dict[str, Track]:
    subsets = divide_ids(ids, file.parts).items()
    tracks = {image_id: track for (_, track), some in subsets for image_id in some}
    return {image_id: tracks[image_id] for image_id in ids}


def _of_tracks(listed: IdList, tracks: Collection[Track]) -> IdList:
    return replace(listed, tracks={key: one for key, one in listed.tracks.items() if one in tracks})
