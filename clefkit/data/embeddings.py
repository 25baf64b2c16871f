"""Reads precomputed image embeddings: `.npz` files with `ids` and `embeddings`, joined by ID."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from clefkit.api import ImageFile
from clefkit.data.arrays import image_id, open_arrays, read_rows, unique_rows
from clefkit.data.ids import first_few
from clefkit.errors import ClefkitError


def read_embeddings(files: Sequence[Path]) -> tuple[list[str], NDArray[np.float32]]:
    """Return the IDs of all the files, each once, and a row for each."""
    ids, arrays = zip(*(read_rows(file, "embeddings") for file in files), strict=True)
    for file, array in zip(files, arrays, strict=True):
        if array.shape[1] != arrays[0].shape[1]:
            raise ClefkitError(
                f"The embeddings in {files[0]} have {arrays[0].shape[1]:,} columns, and those in "
                f"{file} have {array.shape[1]:,}. The files must be parts of one model's output."
            )
    return unique_rows([one for part in ids for one in part], np.concatenate(arrays), _named(files))


def find_rows(images: Sequence[ImageFile], ids: Sequence[str]) -> tuple[list[int], list[str]]:
    """Return the positions of the images in `ids`, and the IDs of the images that have none."""
    row_of = {one: row for row, one in enumerate(ids)}
    # `--extra-train` gives its images new IDs, so those are found by their file names.
    keys = [one.id if one.id in row_of else image_id(one.path.name) for one in images]
    return [row_of[key] for key in keys if key in row_of], [k for k in keys if k not in row_of]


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
