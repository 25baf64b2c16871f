"""The k-nearest-neighbours tagger: the most similar training images vote for their concepts."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import Field

from clefkit.api import (
    Affects,
    BackboneOptions,
    Context,
    ImageFile,
    NeighbourSearch,
    PoolingKind,
    Tagger,
    TrainingData,
)

_TARGETS = "targets.npz"


class Knn(BackboneOptions, NeighbourSearch, Tagger):
    """Scores a concept by its share of the votes of the nearest training images, by cosine.

    An image is never its own neighbour, nor is a copy with the same pixels. Changing `neighbours`,
    `vote` or `similarity_power` fits nothing.

    The search is exact. It uses FAISS with the extra `cpu` on a CPU, or `gpu` on CUDA, and
    otherwise torch. Uninstall faiss-gpu-cu12 before you install `gpu`: that build aborts on an
    H100, so clefkit ignores it on CUDA.
    """

    name = "knn"

    backbone: str = "facebook/dinov2-small"
    pooling: PoolingKind = "auto"
    """`own` is the model's own embedding; `auto` is that if it has one, and else `mean`."""
    centre: bool = True
    """Subtract the training mean from all features, which spreads out the cosine similarities."""
    neighbours: Annotated[int, Affects.PREDICTION] = Field(default=33, ge=1, le=100_000)
    """How many training images vote."""
    vote: Annotated[Literal["plain", "rank", "similarity"], Affects.PREDICTION] = "similarity"
    """A vote's weight: 1 (`plain`), k for the nearest down to 1 (`rank`), or by `similarity`."""
    similarity_power: Annotated[float, Affects.PREDICTION] = Field(default=3.0, gt=0)
    """For vote=similarity: a vote's weight is the cosine to this power, or 0 if negative."""

    def idle_options(self) -> dict[str, str]:
        keys = [] if self.vote == "similarity" else ["similarity_power"]
        return super().idle_options() | dict.fromkeys(keys, "matters only with vote=similarity")

    def prepare(self, context: Context) -> None:
        from clefkit.nn import fetch_encoder

        fetch_encoder(self, context)

    def fit(self, data: TrainingData, folder: Path, context: Context) -> None:
        from clefkit.nn import index_images

        index_images(self, self.pooling, data.train, folder, context, centred=self.centre)
        bits = np.packbits(data.targets(data.train), axis=1)
        np.savez(folder / _TARGETS, bits=bits, concepts=len(data.concepts))

    def score(
        self, images: Sequence[ImageFile], folder: Path, context: Context
    ) -> Iterable[ArrayLike]:
        from clefkit.nn import find_neighbours

        with np.load(folder / _TARGETS) as stored:
            bits, concepts = stored["bits"], int(stored["concepts"])
        for nearest in find_neighbours(self.pooling, images, self.neighbours, folder, context):
            votes = self._vote_weights(nearest.cosines)
            targets = np.unpackbits(bits[nearest.positions], axis=1, count=concepts)
            yield np.minimum(votes @ targets / votes.sum(), 1)

    def nearest_images(
        self, images: Sequence[ImageFile], count: int, folder: Path, context: Context
    ) -> Iterable[list[tuple[str, float]]]:
        from clefkit.nn import neighbour_digests

        return neighbour_digests(self.pooling, images, count, folder, context)

    def _vote_weights(self, cosines: NDArray[np.float32]) -> NDArray[np.float32]:
        if self.vote == "rank":
            return np.arange(len(cosines), 0, -1, dtype=np.float32)
        if self.vote == "similarity" and cosines.max() > 0:
            relative: NDArray[np.float32] = cosines.clip(min=0) / cosines.max()
            return relative**self.similarity_power
        return np.ones_like(cosines)
