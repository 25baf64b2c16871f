"""Matches the glob patterns of an edition's `Layout`, on the disk and then in top-level zips."""

from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from clefkit.api import Layout
from clefkit.data.discovery.directory import Directory, ZipDirectory
from clefkit.data.discovery.listing import Listing, is_hidden
from clefkit.data.discovery.table_file import Kind, TableFile
from clefkit.errors import ClefkitError
from clefkit.store.keys import file_digest


@dataclass(frozen=True)
class LayoutFiles:
    layout: Layout
    listing: Listing

    def patterns(self, kind: str, split: str) -> list[str]:
        patterns = getattr(self.layout, kind, ())
        name = self.layout.split_names.get(split, split)
        return [one.format(split=name) if split else one for one in patterns]

    def table(self, kind: Kind, split: str = "") -> TableFile | None:
        patterns = self.patterns(kind, split)
        for pattern in patterns:
            files = [path for path in self.glob(pattern) if path.is_file()]
            if len(files) > 1 and len(set(map(file_digest, files))) > 1:
                raise ClefkitError(f"Keep only one of {' and '.join(map(str, files))}.")
            if files:
                return self.listing.table(self.listing.folder(files[0].parent), files[0].name)
        for pattern in patterns:
            parent, _, wanted = pattern.rpartition("/")
            for directory in self._in_zips(parent):
                for name in directory.names:
                    if fnmatchcase(name, wanted):
                        return self.listing.table(directory, name)
        return None

    def image_folders(self, split: str) -> list[Directory]:
        """Return the matching folders, the fullest first: an unzip may have stopped half way."""
        patterns = self.patterns("images", split)
        on_disk = [path for one in patterns for path in self.glob(one) if path.is_dir()]
        found = [
            *map(self.listing.folder, on_disk),
            *(directory for one in patterns for directory in self._in_zips(one)),
        ]
        return sorted((one for one in found if one.images), key=lambda one: -len(one.images))

    def glob(self, pattern: str) -> list[Path]:
        """Return the matches, less the hidden ones that the pattern does not spell out."""
        root, literal = self.listing.root, PurePosixPath(pattern).parts

        def is_visible(path: Path) -> bool:
            parts = path.parts[len(root.parts) :]
            return all(part in literal or not is_hidden(part) for part in parts)

        return sorted(filter(is_visible, root.glob(pattern)))

    def _in_zips(self, pattern: str) -> Iterator[ZipDirectory]:
        """Yield the folders that would match if a zip were unpacked in place or under its name."""
        for file in self.glob("*.zip"):
            for directory in self.listing.zip(file):
                places = (directory.folder, f"{file.stem}/{directory.folder}")
                if any(_matches(place, pattern) for place in places):
                    yield directory


def _matches(path: str, pattern: str) -> bool:
    parts, wanted = PurePosixPath(path).parts, PurePosixPath(pattern).parts
    return len(parts) == len(wanted) and all(map(fnmatchcase, parts, wanted))
