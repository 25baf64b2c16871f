"""Finds duplicate images, also resized or recompressed ones, by the cosine of their sketches."""

import json
import timeit
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from itertools import combinations_with_replacement
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from clefkit.api import Context, ImageFile, Reporter
from clefkit.store.steps import StepCache

if TYPE_CHECKING:
    from PIL.Image import Image

NEAR_COSINE = 0.9
"""From this cosine up, `data check` lists two images as near duplicates."""
COPY_COSINE = 0.98
"""From this cosine up, an image is surely a resized or recompressed copy of the other."""

_REVISION = 1
_SIDE = 16
_FINE_SIDE = 48
_BLOCK = 256
_MOST_MATCHES = 4
"""Of an image's near copies, only the closest count. Those lead on to the others."""

Vectors = NDArray[np.float32]


@dataclass(frozen=True, kw_only=True)
class Duplicate:
    """An image and its closest match, in an earlier split or earlier in the same split."""

    split: str
    id: str
    path: Path
    other_split: str
    other_id: str
    other_path: Path
    exact: bool
    """Whether the decoded pixels are equal."""
    similarity: float


class Sketchbook(dict[str, Vectors]):
    """The sketches at hand, by digest. As a scan's visitor, `add` saves a second decoding."""

    def add(self, digest: str, image: "Image") -> None:
        self[digest] = sketch(image)

    def rows(self, images: Sequence[ImageFile], cache: StepCache) -> Vectors:
        """Return the images' sketches. Missing ones are cached for their whole split."""
        # No run needs its sketches again, so they are cached outside the build's journal.
        unlisted = StepCache(cache.root, cache.reporter)
        missing = [image for image in images if image.digest not in self]
        for split in cache.splits.containing(missing):
            self.update(zip(_digests(split), sketches(split, self, unlisted), strict=True))
        return np.array([self[image.digest] for image in images], np.float32).reshape(-1, _SIDE**2)


def sketch(image: "Image", side: int = _SIDE) -> Vectors:
    """Return a unit vector of the local contrast at each pixel of a square grey thumbnail."""
    from PIL.Image import Resampling

    thumbnail = image.convert("L").resize((2 * side, 2 * side), Resampling.BILINEAR)
    grey = np.asarray(thumbnail.convert("F").resize((side + 2, side + 2), Resampling.BILINEAR))
    around = (grey[2:, 1:-1] + grey[:-2, 1:-1] + grey[1:-1, 2:] + grey[1:-1, :-2]) / 4
    # Contrast saturates at a few grey levels, or any two figures in white frames would match.
    vector = np.tanh((grey[1:-1, 1:-1] - around) / 2).ravel()
    return np.asarray(vector / max(float(np.linalg.norm(vector)), 1), dtype=np.float32)


def sketches(images: Sequence[ImageFile], done: Mapping[str, Vectors], cache: StepCache) -> Vectors:
    """Return the images' sketches as rows. `done` holds those already computed, by digest."""

    def sketch_of(image: ImageFile) -> Vectors:
        return done[image.digest] if image.digest in done else sketch(image.open())

    def work(folder: Path, step: Context) -> None:
        rows = np.empty((len(images), _SIDE**2), dtype=np.float32)
        pool = ThreadPoolExecutor()
        try:
            with step.progress("Sketching images", len(images)) as advance:
                for at, row in enumerate(pool.map(sketch_of, images)):
                    rows[at] = row
                    advance(1)
        finally:
            pool.shutdown(cancel_futures=True)
        np.save(folder / "sketches.npy", rows)

    key = {"revision": _REVISION, "images": _digests(images)}
    return np.asarray(np.load(cache.run("sketch", key, work).folder / "sketches.npy"))


def are_copies(first: Path, second: Path) -> bool:
    """Say whether two files show the same picture. A file that cannot be decoded shows none."""
    try:
        ours, theirs = (
            ImageFile(id=file.name, path=file, digest="").open() for file in (first, second)
        )
    except Exception:  # Pillow's decoders raise many kinds, and the scan reports them.
        return False
    return ours.tobytes() == theirs.tobytes() or float(sketch(ours) @ sketch(theirs)) >= COPY_COSINE


def find_duplicates(
    images: Mapping[str, Sequence[ImageFile]], vectors: Mapping[str, Vectors], reporter: Reporter
) -> list[Duplicate]:
    """Return each image's best match in each split, so that n copies give n pairs and not n²."""
    found = []
    for earlier, later in combinations_with_replacement(images, 2):
        within = earlier == later
        with reporter.progress(f"Comparing {later} with {earlier}", len(images[later])) as advance:
            nearest = {}
            for row, other, similarity in _nearest(vectors[later], vectors[earlier], within):
                if similarity >= NEAR_COSINE:
                    nearest[row] = other, min(round(similarity, 4), 1.0)
                advance(1)
        first_row = {image.digest: row for row, image in reversed(list(enumerate(images[earlier])))}
        for row, image in enumerate(images[later]):
            exact = image.digest in first_row and not (within and first_row[image.digest] == row)
            if exact or row in nearest:
                other, similarity = (first_row[image.digest], 1.0) if exact else nearest[row]
                found.append(
                    Duplicate(
                        split=later,
                        id=image.id,
                        path=image.path,
                        other_split=earlier,
                        other_id=images[earlier][other].id,
                        other_path=images[earlier][other].path,
                        exact=exact,
                        similarity=similarity,
                    )
                )
    return sorted(found, key=lambda pair: (pair.split == pair.other_split, -pair.similarity))


def find_copies(
    images: Sequence[ImageFile],
    known: Sequence[Sequence[ImageFile]],
    cache: StepCache,
    book: Sketchbook | None = None,
) -> NDArray[np.bool_]:
    """Return a mask of the images that have a copy in one of the `known` splits."""
    if not images or not any(known):
        return np.zeros(len(images), dtype=np.bool_)

    def work(folder: Path, step: Context) -> None:
        digests = {image.digest for split in known for image in split}
        is_copy = np.array([image.digest in digests for image in images], dtype=np.bool_)
        at_hand = Sketchbook() if book is None else book
        keys = np.concatenate([at_hand.rows(split, cache) for split in known])
        with step.progress("Looking for copies", len(images)) as advance:
            for row, _, similarity in _nearest(at_hand.rows(images, cache), keys, within=False):
                is_copy[row] |= similarity >= COPY_COSINE
                advance(1)
        np.save(folder / "copies.npy", is_copy)

    all_digests = [_digests(split) for split in (images, *known)]
    key = {"revision": _REVISION, "least": COPY_COSINE, "images": all_digests}
    return np.asarray(np.load(cache.run("copies", key, work).folder / "copies.npy"))


def find_near_copies(
    images: Sequence[ImageFile], known: Sequence[ImageFile], cache: StepCache, book: Sketchbook
) -> list[list[str]]:
    """Return pairs of digests: one of `images`, and its near copy among them or the `known`.

    A near copy may be brightened or annotated. Different images of one simple shape are as close
    in their sketches, so a match that is no sure copy must also hold in finer ones.
    """
    by_digest = {image.digest: image for image in (*known, *images)}
    earlier = set(_digests(known))
    order = [*sorted(earlier), *sorted(by_digest.keys() - earlier)]

    @lru_cache(maxsize=4096)
    def fine(row: int) -> Vectors:
        return sketch(by_digest[order[row]].open(), _FINE_SIDE)

    def work(folder: Path, step: Context) -> None:
        vectors, pairs = book.rows([by_digest[digest] for digest in order], cache), []
        with step.progress("Looking for near copies", len(order) - len(earlier)) as advance:
            for row, cosines in _cosines(vectors, vectors, within=True, first=len(earlier)):
                near = np.flatnonzero(cosines >= NEAR_COSINE)
                for other in near[np.argsort(-cosines[near], kind="stable")][:_MOST_MATCHES]:
                    if cosines[other] >= COPY_COSINE or fine(row) @ fine(other) >= NEAR_COSINE:
                        pairs.append([order[row], order[other]])
                advance(1)
        (folder / "pairs.json").write_text(json.dumps(pairs), encoding="utf-8")

    key = {"revision": _REVISION, "images": order, "known": len(earlier)}
    return list(
        json.loads((cache.run("near-copies", key, work).folder / "pairs.json").read_bytes())
    )


def seconds_to_compare(pairs: float) -> float:
    """Estimate the time that the searches for copies take for so many pairs of images."""
    vectors = np.ones((32 * _BLOCK, _SIDE**2), dtype=np.float32)

    def search() -> None:
        for _, cosines in _cosines(vectors[:_BLOCK], vectors, within=False):
            np.flatnonzero(cosines < 0)

    return min(timeit.repeat(search, repeat=5, number=1)) * pairs / (_BLOCK * len(vectors))


def _digests(images: Sequence[ImageFile]) -> list[str]:
    return [image.digest for image in images]


def _nearest(queries: Vectors, keys: Vectors, within: bool) -> Iterator[tuple[int, int, float]]:
    """Yield each query's row, its nearest key's row and their cosine."""
    for row, cosines in _cosines(queries, keys, within):
        best = int(cosines.argmax())
        yield row, best, float(cosines[best])


def _cosines(
    queries: Vectors, keys: Vectors, within: bool, first: int = 0
) -> Iterator[tuple[int, Vectors]]:
    """Yield each query's row, from the `first`, and its cosines with the keys.

    Queries go in blocks, so memory grows linearly. With `within`, only earlier rows are keys.
    """
    for start in range(first, len(queries) if len(keys) else 0, _BLOCK):
        end = start + _BLOCK
        cosines = queries[start:end] @ (keys[:end] if within else keys).T
        if within:
            cosines[:, start:] = np.tril(cosines[:, start:], -1)
        yield from enumerate(cosines, start)
