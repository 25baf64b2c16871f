"""The base of the metrics that compare a caption's embedding with its image's."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING

from clefkit.api import Evaluation, ImageFile, Reporter, UnavailableError
from clefkit_plugins.metrics.text import CompareFn, PreparedMetric

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from clefkit_plugins.metrics.image_text.dual_encoder import DualEncoder

    Floats = NDArray[np.float32]

_CACHE_BYTES = 500_000_000  # 100,000 embeddings of up to 1,024 dimensions.
_TEXT_BATCH = 64


class ImageTextMetric(PreparedMetric):
    """Compares a caption with its image, under a model that embeds both in one space."""

    cheap = False
    needs_images = True

    model: str

    def model_sources(self) -> dict[str, str]:
        return {"model": self.model}

    @abstractmethod
    def load_encoder(self, reporter: Reporter) -> DualEncoder: ...

    def prepare(self, references: Sequence[str], reporter: Reporter) -> CompareFn:
        return partial(self._compare, self.load_encoder(reporter))

    def compare(self, evaluation: Evaluation[str], reporter: Reporter) -> Iterable[float]:
        self._images(evaluation)  # Missing images are reported before the model is downloaded.
        return super().compare(evaluation, reporter)

    def _compare(
        self, encoder: DualEncoder, evaluation: Evaluation[str], reporter: Reporter
    ) -> Iterable[float]:
        images, captions = self._embed(encoder, evaluation, evaluation.predicted, reporter)
        return map(float, image_score(images, captions))

    def _prompt(self, text: str) -> str:
        return text

    def _images(self, evaluation: Evaluation[str]) -> Sequence[ImageFile]:
        if evaluation.images is None:
            raise UnavailableError(f"'{self.name}' needs the images. Pass --data DIR.")
        if absent := [image.path for image in evaluation.images if not image.digest]:
            raise UnavailableError(
                f"{len(absent):,} of the images are missing or unreadable, such as {absent[0]}. "
                "Pass a complete data folder with --data DIR."
            )
        return evaluation.images

    def _embed(
        self,
        encoder: DualEncoder,
        evaluation: Evaluation[str],
        texts: Sequence[str],
        reporter: Reporter,
    ) -> tuple[Floats, Floats]:
        images = self._embed_images(encoder, evaluation, reporter)
        return images, self._embed_texts(encoder, list(map(self._prompt, texts)), reporter)

    def _embed_images(
        self, encoder: DualEncoder, evaluation: Evaluation[str], reporter: Reporter
    ) -> Floats:
        """Embed each distinct image once. Only images are cached: they cost far more than texts."""
        from clefkit_plugins.metrics.cache import VectorCache

        images = self._images(evaluation)
        digests = [image.digest for image in images]
        file = evaluation.cache / "images.sqlite" if evaluation.cache else None
        model = repr([self.revision, encoder.fingerprint])
        with closing(VectorCache(file, _CACHE_BYTES, model, digests, reporter)) as cache:
            vectors = cache.read(digests)
            pending = {image.digest: image for image in images if image.digest not in vectors}
            with reporter.progress(f"{self.name}: images", len(pending)) as advance:
                for batch in _batches(list(pending), encoder.image_batch):
                    rows = encoder.embed_images([pending[digest] for digest in batch])
                    embedded = dict(zip(batch, rows, strict=True))
                    cache.write(embedded)
                    vectors |= embedded
                    advance(len(batch))
        return _stack([vectors[digest] for digest in digests])

    def _embed_texts(self, encoder: DualEncoder, texts: list[str], reporter: Reporter) -> Floats:
        """Embed each distinct text once, in batches of similar length to save padding."""
        distinct = sorted(dict.fromkeys(texts), key=len)
        vectors: dict[str, Floats] = {}
        with reporter.progress(f"{self.name}: captions", len(distinct)) as advance:
            for batch in _batches(distinct, _TEXT_BATCH):
                vectors.update(zip(batch, encoder.embed_texts(batch), strict=True))
                advance(len(batch))
        return _stack([vectors[text] for text in texts])


def positive_cosine(first: Floats, second: Floats) -> Floats:
    """Return max(cosine, 0) of each pair of rows, which have unit length."""
    import numpy as np

    cosines: Floats = np.einsum("ij,ij->i", first, second)
    return cosines.clip(min=0)


def image_score(images: Floats, captions: Floats) -> Floats:
    """Return 2.5 x max(cosine, 0), which can exceed 1."""
    return 2.5 * positive_cosine(images, captions)


def _stack(rows: Sequence[Floats]) -> Floats:
    import numpy as np  # Listing the metrics does not load it.

    return np.stack(rows)


def _batches(items: list[str], size: int) -> list[list[str]]:
    return [items[start : start + size] for start in range(0, len(items), size)]
