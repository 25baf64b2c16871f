"""Reads `.npz` files with `ids` and a row of numbers for each image, such as its embedding.

Nothing is unpickled.
"""

import math
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from clefkit.api import ImageFile
from clefkit.data.ids import first_few, id_of_file
from clefkit.data.tables.text import MAX_BYTES, MAX_LINES, ZIP_ERRORS
from clefkit.errors import ClefkitError, brief_cause

MAX_UNPACKED = 2**31
"""The most bytes that a compressed array may unpack to. Others are bounded by their file."""
# A distributed sampler repeats images to fill its last batch, and half precision rounds them anew.
_ROUNDING = 2e-3


@dataclass(frozen=True)
class ArrayFile:
    """An open `.npz` file. An array's header is checked before any memory is taken for it."""

    path: Path
    archive: zipfile.ZipFile

    @property
    def names(self) -> list[str]:
        return [
            name.removesuffix(".npy") for name in self.archive.namelist() if name.endswith(".npy")
        ]

    def ids(self) -> list[str]:
        """Return the array `ids`, each without its folder and file ending."""
        return list(map(id_of_file, self.text("ids")))

    def text(self, name: str) -> list[str]:
        shape, dtype = self._header(name)
        if dtype.kind not in "USiu" or math.prod(shape) not in shape:
            raise self._fault(name, f"must be a list of text, and is {dtype} of shape {shape}")
        if math.prod(shape) > MAX_LINES or math.prod(shape) * dtype.itemsize > 4 * MAX_BYTES:
            raise self._fault(name, f"is too long for a list of names: {dtype} of shape {shape}")
        items = self._read(name).ravel().tolist()
        return [
            (item.decode(errors="replace") if isinstance(item, bytes) else str(item)).strip()
            for item in items
        ]

    def shape(self, name: str) -> tuple[int, ...]:
        return self._header(name)[0]

    def numbers(self, name: str) -> NDArray[np.float32]:
        """Return an array as float32. Check its `shape` first."""
        if (dtype := self._header(name)[1]).kind not in "fiub":
            raise self._fault(name, f"must hold numbers, and holds {dtype}")
        with np.errstate(over="ignore"):  # `unique_rows` reports the infinity.
            return self._read(name).astype(np.float32, copy=False)

    def _header(self, name: str) -> tuple[tuple[int, ...], np.dtype[Any]]:
        if name not in self.names:
            raise ClefkitError(
                f"{self.path} has no array '{name}', only: {first_few(self.names) or 'none'}. "
                f"Name each array when you save it, as in np.savez(FILE, {name}=...)."
            )
        entry = self.archive.getinfo(f"{name}.npy")
        # `zipfile` unpacks bzip2 and LZMA with no limit on memory.
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise self._fault(name, "is compressed in a way that NumPy never writes")
        with _explaining_damage(self.path), self.archive.open(entry) as file:
            is_first = npy.read_magic(file) == (1, 0)
            read = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
            shape, _, dtype = read(file)
        if dtype.hasobject:
            kind = "str" if len(shape) == 1 else "float"
            raise ClefkitError(
                f"{self.path}: '{name}' holds Python objects, as pandas gives them, and pickles "
                f"are never read. Save it as {name}=np.array({name}, dtype={kind})."
            )
        size = math.prod(shape) * dtype.itemsize
        if size > entry.file_size or min(shape, default=0) < 0:
            raise self._fault(name, "is shorter than its header says, so the file is damaged")
        if size > max(MAX_UNPACKED, self.path.stat().st_size):
            raise self._fault(
                name,
                f"unpacks to more than the limit of {MAX_UNPACKED // 2**30} GiB. If it is really "
                "that large, save it with np.savez, which does not compress",
            )
        return shape, dtype

    def _read(self, name: str) -> NDArray[Any]:
        with _explaining_damage(self.path), self.archive.open(f"{name}.npy") as file:
            return npy.read_array(file, allow_pickle=False)

    def _fault(self, name: str, what: str) -> ClefkitError:
        return ClefkitError(f"{self.path}: '{name}' {what}.")


@contextmanager
def open_arrays(path: Path) -> Iterator[ArrayFile]:
    try:
        archive = zipfile.ZipFile(path)
    except OSError as error:
        raise ClefkitError(f"{path} cannot be read: {error.strerror or error}.") from error
    except ZIP_ERRORS:
        raise ClefkitError(
            f"{path} is not an .npz file, or it was cut off. Save it with np.savez."
        ) from None
    with archive:
        yield ArrayFile(path, archive)


def _read_rows(path: Path, name: str) -> tuple[list[str], NDArray[np.float32]]:
    """Return a file's image IDs, each once, and their finite rows of the 2-D array `name`."""
    with open_arrays(path) as file:
        ids, shape = file.ids(), file.shape(name)
        if len(shape) != 2 or shape[0] != len(ids) or 0 in shape:
            raise ClefkitError(
                f"{path}: '{name}' needs a row for each of the {len(ids):,} ids, and has the "
                f"shape {shape}."
            )
        return unique_rows(ids, file.numbers(name), str(path))


def unique_rows(
    ids: Sequence[str], values: NDArray[np.float32], source: str
) -> tuple[list[str], NDArray[np.float32]]:
    """Keep the first row of each ID. Refuse NaN, infinity, and a repeated ID whose rows differ."""
    if "" in ids:
        raise ClefkitError(f"{source}: row {ids.index('') + 1:,} has no ID.")
    if faulty := [ids[int(at)] for at in np.flatnonzero(~np.isfinite(values).all(axis=1))]:
        raise ClefkitError(f"{source}: the rows of {first_few(faulty)} hold NaN or infinity.")
    first: dict[str, int] = {}
    repeats = [(at, first[key]) for at, key in enumerate(ids) if first.setdefault(key, at) != at]
    clashes = {
        ids[at]: None
        for at, earlier in repeats
        if not np.allclose(values[at], values[earlier], rtol=_ROUNDING, atol=_ROUNDING)
    }
    if clashes:
        raise ClefkitError(
            f"{source}: these IDs are repeated with different rows: {first_few(list(clashes))}. "
            "Keep one row of each."
        )
    return list(first), values[list(first.values())] if repeats else values


@contextmanager
def _explaining_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except (*ZIP_ERRORS, OSError, SyntaxError, TokenError, TypeError) as error:
        raise ClefkitError(f"{path} is damaged ({brief_cause(error)}). Save it again.") from None


def read_embeddings(files: Sequence[Path]) -> tuple[list[str], NDArray[np.float32]]:
    """Return the IDs of all the files, each once, and a row for each."""
    ids, arrays = zip(*(_read_rows(file, "embeddings") for file in files), strict=True)
    for file, array in zip(files, arrays, strict=True):
        if array.shape[1] != arrays[0].shape[1]:
            raise ClefkitError(
                f"The embeddings in {files[0]} have {arrays[0].shape[1]:,} columns, and those in "
                f"{file} have {array.shape[1]:,}. The files must be parts of one model's output."
            )
    return unique_rows([key for part in ids for key in part], np.concatenate(arrays), _named(files))


def find_rows(images: Sequence[ImageFile], ids: Sequence[str]) -> tuple[list[int], list[str]]:
    """Return the positions of the images in `ids`, and the IDs of the images that have none."""
    row_of = {key: row for row, key in enumerate(ids)}
    # `--extra-train` gives its images new IDs, so those are found by their file names.
    keys = [image.id if image.id in row_of else id_of_file(image.path.name) for image in images]
    missing = [key for key in keys if key not in row_of]
    return [row_of[key] for key in keys if key in row_of], missing


def require_embeddings(files: Sequence[Path], splits: Iterable[Sequence[ImageFile]]) -> None:
    """Raise unless each image has a row of its own. This reads only the IDs."""
    ids = []
    for file in files:
        with open_arrays(file) as arrays:
            ids += arrays.ids()
    images = [image for split in splits for image in split]
    rows, missing = find_rows(images, ids)
    if missing:
        raise ClefkitError(
            f"{len(missing):,} of the {len(images):,} images have no embedding in {_named(files)}: "
            f"{first_few(missing)}. The IDs there are like {first_few(ids[:1]) or 'none'}. Add "
            "these rows, or another file, as in embeddings=train.npz,valid.npz,test.npz."
        )
    first: dict[int, ImageFile] = {}
    for row, image in zip(rows, images, strict=True):
        if first.setdefault(row, image).digest != image.digest:
            raise ClefkitError(
                f"{first[row].path} and {image.path} are different images with the same ID, "
                f"{ids[row]}, so their embeddings cannot be told apart. Rename one of them."
            )


def _named(files: Sequence[Path]) -> str:
    return " and ".join(map(str, files))
