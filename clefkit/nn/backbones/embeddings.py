"""Precomputed embeddings, in a folder that stands in for that of a frozen backbone."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from clefkit.api import Context, ImageFile
from clefkit.data.embeddings import find_rows, read_embeddings
from clefkit.data.ids import first_few
from clefkit.errors import MissingRowsError
from clefkit.store.files import check_format, write_json

_FORMAT = 1
_DESCRIPTION = "embeddings.json"
_ROWS = "embeddings.npy"


def fetch_embeddings(files: Sequence[Path], context: Context) -> Path:
    """Return a shared folder with the files' rows. A model that keeps it needs them no more."""

    def join(folder: Path, step: Context) -> None:
        ids, rows = read_embeddings(files)
        write_json(folder / _DESCRIPTION, {"format": _FORMAT, "ids": ids})
        np.save(folder / _ROWS, np.ascontiguousarray(rows))

    return context.shared("embeddings", {"files": files}, join)


def holds_embeddings(folder: Path) -> bool:
    return (folder / _DESCRIPTION).is_file()


def embeddings_of(images: Sequence[ImageFile], folder: Path) -> NDArray[np.float32]:
    stored = json.loads((folder / _DESCRIPTION).read_bytes())
    check_format(folder / _DESCRIPTION, stored["format"], _FORMAT)
    rows, missing = find_rows(images, stored["ids"])
    if missing:
        raise MissingRowsError(
            f"The model was fitted on precomputed embeddings, which have no row for "
            f"{first_few(missing)}. It cannot encode new images: build the run again with their "
            "rows added to embeddings=, or with a backbone."
        )
    return np.asarray(np.load(folder / _ROWS, mmap_mode="r")[rows])
