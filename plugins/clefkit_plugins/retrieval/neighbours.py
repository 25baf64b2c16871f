"""Indexes images by their features, and finds an image's nearest neighbours by cosine."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from clefkit.api import BackboneOptions, ClefkitError, Context, ImageFile
from clefkit.nn import (
    Pooling,
    concatenated_widths,
    fetch_encoder,
    frozen_features,
    keep_encoder,
    kept_encoder,
)
from clefkit_plugins.balancing import balancing_scale
from clefkit_plugins.retrieval.exact_search import l2_normalise, nearest

PoolingKind = Literal["max", "mean", "gem"]

_INDEX = "neighbours.npz"


class Neighbours(NamedTuple):
    positions: NDArray[np.int64]
    """Indices into the stored images, nearest first."""
    cosines: NDArray[np.float32]


def index_images(
    options: BackboneOptions,
    pooling: PoolingKind,
    images: Sequence[ImageFile],
    folder: Path,
    context: Context,
    *,
    centred: bool = False,
) -> None:
    """Save the encoder and the images' features in a model's folder, for `find_neighbours`.

    If `centred`, the mean of these features is subtracted from them and from every query.
    """
    digests = [image.digest for image in images]
    if len(set(digests)) < 2:
        raise ClefkitError("Neighbour search needs at least two different labelled images.")
    encoder = fetch_encoder(options, context)
    keep_encoder(encoder, folder)
    features = frozen_features(encoder, Pooling(pooling), images, context)
    centre = features.mean(axis=0, dtype=np.float64).astype(np.float32) if centred else 0
    balance: dict[str, Any] = {}
    if widths := concatenated_widths(encoder):
        balance["scale"] = balancing_scale(features.std(axis=0), widths)
    np.savez(
        folder / _INDEX,
        vectors=l2_normalise((features - centre) * balance.get("scale", 1)),
        digests=np.array(digests, dtype=np.bytes_),
        centre=centre,
        **balance,
    )


def find_neighbours(
    pooling: PoolingKind, images: Sequence[ImageFile], k: int, folder: Path, context: Context
) -> Iterator[Neighbours]:
    """Yield up to `k` neighbours for each image, never the image itself or an exact copy."""
    with np.load(folder / _INDEX) as stored:
        vectors, digests, centre = stored["vectors"], stored["digests"], stored.get("centre", 0)
        scale = stored.get("scale", 1)
    query_digests = [image.original_digest.encode() for image in images]
    copies = Counter(digests.tolist())
    features = frozen_features(kept_encoder(folder), Pooling(pooling), images, context)
    queries = l2_normalise((features - centre) * scale)
    found = nearest(vectors, queries, k + max(copies[digest] for digest in query_digests))
    for digest, (positions, cosines) in zip(query_digests, found, strict=True):
        others = digests[positions] != digest
        yield Neighbours(positions[others][:k], cosines[others][:k])


def neighbour_digests(
    pooling: PoolingKind, images: Sequence[ImageFile], k: int, folder: Path, context: Context
) -> Iterator[list[tuple[str, float]]]:
    """As `find_neighbours`, in the form of `NeighbourSearch.nearest_images`."""
    with np.load(folder / _INDEX) as stored:
        digests = stored["digests"].astype(str)
    for positions, cosines in find_neighbours(pooling, images, k, folder, context):
        yield list(zip(digests[positions].tolist(), cosines.tolist(), strict=True))
