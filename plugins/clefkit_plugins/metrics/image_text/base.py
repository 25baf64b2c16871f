"""What the metrics that look at the image share: unit vectors of images and texts, in batches."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from clefkit.api import Evaluation, ImageFile, Reporter, UnavailableError
from clefkit_plugins.metrics.text import Comparer, PreparedMetric

if TYPE_CHECKING:
    from clefkit_plugins.metrics.image_text.dual_encoder import DualEncoder

Floats = NDArray[np.float32]

_WEIGHT = 2.5
_TEXT_BATCH = 64


class ImageTextMetric(PreparedMetric):
    """Compares a caption with its image, under a model that embeds both in one space."""

    cheap = False
    needs_images = True

    @abstractmethod
    def load_encoder(self, reporter: Reporter) -> DualEncoder: ...

    @abstractmethod
    def compare_with(
        self, encoder: DualEncoder, evaluation: Evaluation[str], reporter: Reporter
    ) -> Iterable[float]: ...

    def comparer(self, references: Sequence[str], reporter: Reporter) -> Comparer:
        return partial(self.compare_with, self.load_encoder(reporter))

    def compare(self, evaluation: Evaluation[str], reporter: Reporter) -> Iterable[float]:
        self.images_of(evaluation)  # Before any download.
        return super().compare(evaluation, reporter)

    def images_of(self, evaluation: Evaluation[str]) -> Sequence[ImageFile]:
        if evaluation.images is None:
            raise UnavailableError(f"'{self.name}' needs the images. Pass --data DIR.")
        if absent := [image.path for image in evaluation.images if not image.digest]:
            raise UnavailableError(
                f"{len(absent):,} of the images are missing or unreadable, such as {absent[0]}. "
                "Pass a complete data folder with --data DIR."
            )
        return evaluation.images

    def embed_images(
        self, encoder: DualEncoder, evaluation: Evaluation[str], reporter: Reporter
    ) -> Floats:
        """Embed each distinct image that the cache lacks, and keep each finished batch."""
        from clefkit_plugins.metrics.image_text.vector_store import VectorStore

        images = self.images_of(evaluation)
        digests = [image.digest for image in images]
        owner = [self.revision, encoder.identity]
        with VectorStore(evaluation.cache, repr(owner), reporter) as store:
            vectors = store.read(digests)
            pending = {image.digest: image for image in images if image.digest not in vectors}
            with reporter.progress(f"{self.name}: images", len(pending)) as advance:
                for batch in _batches(list(pending), encoder.image_batch):
                    rows = encoder.embed_images([pending[digest] for digest in batch])
                    fresh = dict(zip(batch, rows, strict=True))
                    store.write(fresh)
                    vectors |= fresh
                    advance(len(batch))
        return np.stack([vectors[digest] for digest in digests])

    def embed_texts(self, encoder: DualEncoder, texts: Sequence[str], reporter: Reporter) -> Floats:
        """Embed each distinct text once. Texts of like length share a batch, to save padding."""
        distinct = sorted(dict.fromkeys(texts), key=len)
        vectors: dict[str, Floats] = {}
        with reporter.progress(f"{self.name}: captions", len(distinct)) as advance:
            for batch in _batches(distinct, _TEXT_BATCH):
                vectors.update(zip(batch, encoder.embed_texts(batch), strict=True))
                advance(len(batch))
        return np.stack([vectors[text] for text in texts])


def agreement(first: Floats, second: Floats) -> Floats:
    """Return the cosine of each pair of unit rows, floored at 0."""
    floored: Floats = np.einsum("ij,ij->i", first, second).clip(min=0)
    return floored


def image_score(images: Floats, captions: Floats) -> Floats:
    """Return 2.5 x max(cosine, 0), which can pass 1."""
    return _WEIGHT * agreement(images, captions)


def _batches(items: list[str], size: int) -> list[list[str]]:
    return [items[start : start + size] for start in range(0, len(items), size)]
