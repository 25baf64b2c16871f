"""Captions copied from the most similar training images."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from clefkit.api import (
    Affects,
    BackboneOptions,
    Captioner,
    Context,
    ImageFile,
    Mix,
    NeighbourSearch,
    PoolingKind,
    TrainingData,
    fetch_metrics,
    parse_mix,
)
from clefkit_plugins.ensemblers.pool import Pool
from clefkit_plugins.ensemblers.utility import Utility, first_argmax

_CAPTIONS = "captions.json"
_NAMES = "names.json"
_FEWEST_VOTERS = 3
_Neighbours = Annotated[int, Field(ge=1, le=100_000)]


class Retrieval(BackboneOptions, NeighbourSearch, Captioner):
    """Gives an image the most typical caption of its nearest training images, by cosine.

    The search is exact, and an image or an exact copy of it is never its own neighbour.
    `neighbours=1` copies the nearest caption. Nothing is tuned: for a tuned length or another
    shortlist, add `--members 1 --ensemble consensus`.
    """

    name = "retrieval"

    backbone: str = "facebook/dinov2-small"
    pooling: PoolingKind = "auto"
    """`own` is the model's own embedding; `auto` is that if it has one, and else `mean`."""
    neighbours: Annotated[_Neighbours | Literal["auto"], Affects.PREDICTION] = "auto"
    """Choose among this many neighbours' captions, and offer them all to an ensembler. `auto` is
    a fifth of the training images, and at most 100."""
    consensus: Mix | None = "rouge1"
    """Rank first the caption most like the other neighbours', by this metric or sum of metrics.
    `none` ranks by nearness alone."""

    def idle_options(self) -> dict[str, str]:
        idle = super().idle_options()
        if self.consensus and self.neighbours in range(_FEWEST_VOTERS):
            idle["consensus"] = "needs three neighbours or more, such as neighbours=40"
        return idle

    def metrics(self) -> list[str]:
        return list(parse_mix(self.consensus)) if self.consensus else []

    def stores_captions(self) -> bool:
        return True

    def prepare(self, context: Context) -> None:
        from clefkit.nn import fetch_encoder

        if self.consensus:
            fetch_metrics(parse_mix(self.consensus), context)
        fetch_encoder(self, context)

    def fit(self, data: TrainingData, folder: Path, context: Context) -> None:
        from clefkit.nn import index_images

        captioned = [example for example in data.train if example.caption.strip()]
        index_images(self, self.pooling, captioned, folder, context)
        (folder / _CAPTIONS).write_text(json.dumps([example.caption for example in captioned]))
        if data.names:
            (folder / _NAMES).write_text(json.dumps(dict(data.names)))

    def caption(
        self, images: Sequence[ImageFile], folder: Path, context: Context
    ) -> Iterable[list[str]]:
        from clefkit.nn import find_neighbours

        captions = json.loads((folder / _CAPTIONS).read_text())
        # If most images were neighbours, all would get the same caption.
        count = (
            max(1, min(100, len(captions) // 5)) if self.neighbours == "auto" else self.neighbours
        )
        found = find_neighbours(self.pooling, images, count, folder, context)
        candidate_lists = ([captions[at] for at in nearest.positions] for nearest in found)
        if self.consensus is None or count < _FEWEST_VOTERS:
            yield from candidate_lists
            return
        mix = parse_mix(self.consensus)
        names = json.loads(file.read_text()) if (file := folder / _NAMES).exists() else {}
        utility = Utility(mix, captions, names, context)
        for image, candidates in zip(images, candidate_lists, strict=True):
            pool = Pool([candidates])
            rated = utility.score(image, pool.captions, pool.pseudo_references([1]))
            best = rated.captions[first_argmax(rated.terms @ np.array(list(mix.values())))]
            candidates.remove(best)
            yield [best, *candidates]

    def nearest_images(
        self, images: Sequence[ImageFile], count: int, folder: Path, context: Context
    ) -> Iterable[list[tuple[str, float]]]:
        from clefkit.nn import neighbour_digests

        return neighbour_digests(self.pooling, images, count, folder, context)
