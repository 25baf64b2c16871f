"""`images.json`: the images whose labels a run has seen, itself or through the runs it uses."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from clefkit.api import ImageFile
from clefkit.errors import ClefkitError
from clefkit.store.files import check_format, write_bytes

SEEN_IMAGES = "images.json"
_FORMAT = 1
_FIELDS = ("ids", "trained", "tuned")


def short_digest(image: ImageFile) -> str:
    """Enough of the pixel hash to recognise the image in another data set."""
    return image.digest[:16]


@dataclass(frozen=True)
class SeenImages:
    ids: frozenset[str]
    """The IDs of the images whose predictions come from models that have seen them."""
    trained: frozenset[str]
    """The short digests of the images that the stored models, a final fit's too, trained on."""
    tuned: frozenset[str]

    @classmethod
    def read(cls, run: Path) -> Self:
        path = run / SEEN_IMAGES
        try:
            stored = json.loads(path.read_bytes())
            check_format(path, stored["format"], _FORMAT)
            return cls(*(frozenset(stored[name]) for name in _FIELDS))
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise ClefkitError(
                f"{path} cannot be read ({error}). Build the run again with --force."
            ) from error

    def write(self, run: Path) -> None:
        lists = {name: sorted(getattr(self, name)) for name in _FIELDS}
        write_bytes(run / SEEN_IMAGES, json.dumps({"format": _FORMAT, **lists}).encode())
