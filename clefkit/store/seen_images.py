"""`images.json`: the images whose labels a run has seen, itself or through the runs it uses."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Self

from clefkit.api import ImageFile
from clefkit.api.limits import read_json
from clefkit.errors import ClefkitError
from clefkit.store.files import write_bytes
from clefkit.store.migrations import IMAGES_FORMAT

SEEN_IMAGES = "images.json"


def short_digest(image: ImageFile) -> str:
    """Return enough of the pixel hash to recognise the image in another data set."""
    return image.digest[:16]


def short_digests(images: Iterable[ImageFile]) -> frozenset[str]:
    return frozenset(map(short_digest, images))


@dataclass(frozen=True, kw_only=True)
class SeenImages:
    ids: frozenset[str] = frozenset()
    """The IDs of the images whose predictions come from models that have seen them."""
    trained: frozenset[str] = frozenset()
    """The short digests of the images that the stored models, a final fit's too, trained on."""
    tuned: frozenset[str] = frozenset()
    final: frozenset[str] = frozenset()
    """Those of `trained` that only a final fit trained on."""

    def __or__(self, other: "SeenImages") -> "SeenImages":
        return SeenImages(trained=self.trained | other.trained, tuned=self.tuned | other.tuned)

    def of_first_fit(self) -> "SeenImages":
        return SeenImages(trained=self.trained - self.final, tuned=self.tuned)

    @classmethod
    def read(cls, run: Path) -> Self:
        path = run / SEEN_IMAGES
        try:
            stored = IMAGES_FORMAT.migrated(read_json(path), path)
            return cls(**{field.name: frozenset(stored[field.name]) for field in fields(cls)})
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise ClefkitError(
                f"{path} cannot be read ({error}). Build the run again with --force."
            ) from error

    def write(self, run: Path) -> None:
        lists = {name: sorted(digests) for name, digests in vars(self).items()}
        stored = {"format": IMAGES_FORMAT.number, **lists}
        write_bytes(run / SEEN_IMAGES, json.dumps(stored).encode())
