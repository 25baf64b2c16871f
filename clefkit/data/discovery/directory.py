"""One folder, on the disk or in a zip: its files, its image IDs and the split that it names."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from string import digits

from clefkit.data.discovery.archives import Archive
from clefkit.data.discovery.names import Track, by_prefix, split_in, tracks_of
from clefkit.data.ids import is_image_name, without_ending
from clefkit.store.steps import StepCache

TABLE_ENDINGS = (".csv", ".tsv", ".txt")

_UNSUPPORTED_IMAGE_ENDINGS = (
    *(".avif", ".dcm", ".dicom", ".heic", ".j2k", ".jfif", ".jp2", ".jpe", ".jxl"),
    *(".nii", ".nii.gz", ".pgm", ".ppm"),
)
_NON_IMAGE_ENDINGS = (*TABLE_ENDINGS, ".json", ".md", ".npy", ".npz", ".pt", ".xml", ".zip")


@dataclass(frozen=True, kw_only=True, eq=False)
class Directory:
    path: Path
    """The path that messages show. It may lead through a zip, as in `dev.zip/images`."""
    parts: tuple[str, ...]
    """The folder names from the data folder down, which may tell the split and the track."""
    names: Sequence[str]
    """The names of its files."""
    packed = False

    @cached_property
    def split(self) -> str | None:
        return split_in(*self.parts)

    @cached_property
    def images(self) -> dict[str, tuple[str, ...]]:
        return images_by_id(self.names)

    @cached_property
    def unreadable(self) -> set[str]:
        """The IDs of the images whose only file has an unsupported ending."""
        return {key for key, names in self.images.items() if not is_image_name(names[0])}

    @cached_property
    def table_names(self) -> list[str]:
        return [name for name in self.names if name.lower().endswith(TABLE_ENDINGS)]

    @cached_property
    def groups(self) -> list[tuple[str, Track, list[str]]]:
        """The prefix, track and IDs of each group of IDs that differ only in their last number."""
        groups = by_prefix(self.images)
        tracks = tracks_of(groups, self.parts)
        return [(prefix, tracks[prefix], ids) for prefix, ids in groups.items()]

    def ids_in(self, track: Track) -> set[str]:
        return {image_id for _, own, ids in self.groups if own == track for image_id in ids}

    @cached_property
    def image_folder(self) -> Path:
        """The folder on the disk that holds the images. Packed images are unpacked now."""
        return self.unpack([name for name in self.names if is_image_name(name)])

    def unpack(self, names: Sequence[str]) -> Path:
        """Return a folder on the disk that has these files."""
        return self.path

    def path_of(self, name: str) -> Path:
        return self.path / name

    def size(self, name: str) -> int | None:
        """Return a file's size in bytes, or None if it is unknown."""
        try:
            return (self.path / name).stat().st_size
        except OSError:
            return None


@dataclass(frozen=True, kw_only=True, eq=False)
class ZipDirectory(Directory):
    archive: Archive
    folder: str
    cache: StepCache
    packed = True

    def unpack(self, names: Sequence[str]) -> Path:
        return self.archive.unpack(self.folder, names, self.cache)

    def size(self, name: str) -> int:
        return self.archive.folders[self.folder][name].file_size


def common_parts(directories: Sequence[Directory]) -> tuple[str, ...]:
    """Return the leading folder names that all these directories share."""
    levels = zip(*(one.parts for one in directories), strict=False)
    return tuple(names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels))


def images_by_id(names: Iterable[str]) -> dict[str, tuple[str, ...]]:
    """Return the file names of each image ID. Several files can share an ID.

    A file with an unsupported ending counts too if it has an image format's ending, or is numbered
    like the images beside it. It is then reported as a fault, instead of being overlooked.
    """
    found: dict[str, tuple[str, ...]] = {}
    others = []
    for name in names:
        if is_image_name(name):
            image_id = name.rpartition(".")[0]
            found[image_id] = (*found[image_id], name) if image_id in found else (name,)
        elif not name.lower().endswith(_NON_IMAGE_ENDINGS):
            others.append(name)
    prefixes = by_prefix(found) if others else {}
    for name in others:
        image_id = without_ending(name.removesuffix(".gz").rsplit(".", 1)[0])
        numbered_alike = image_id != (prefix := image_id.rstrip(digits)) and prefix in prefixes
        if numbered_alike or name.lower().endswith(_UNSUPPORTED_IMAGE_ENDINGS):
            found.setdefault(image_id, (name,))
    return found
