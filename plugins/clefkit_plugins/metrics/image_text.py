"""The metrics that compare a caption with its image.

CLIPScore and RefCLIPScore are by Hessel et al. 2021, https://arxiv.org/abs/2104.08718. `similarity`
is the organisers' score of 2025 and 2026, under MedImageInsight.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING

from clefkit.api import (
    Citation,
    Evaluation,
    ImageFile,
    LeaderboardColumn,
    Reporter,
    UnavailableError,
)
from clefkit_plugins.bibliography import works
from clefkit_plugins.metrics.hub import fetch_model
from clefkit_plugins.metrics.text import CompareFn, PreparedMetric

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from clefkit_plugins.metrics.clip_network import DualEncoder

    Floats = NDArray[np.float32]

_CACHE_BYTES = 500_000_000  # 100,000 embeddings of up to 1,024 dimensions.
_TEXT_BATCH = 64
_INSIGHT_TOKENIZER = "language_model/clip_tokenizer_4.16.2"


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
        return map(float, _image_score(images, captions))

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
        """Embed each distinct image once. Only images are kept on disk: texts seldom return."""
        from clefkit_plugins.metrics.cache import VectorCache

        images = self._images(evaluation)
        digests = [image.digest for image in images]
        file = evaluation.cache / "images.sqlite" if evaluation.cache else None
        model = repr([self.revision, encoder.fingerprint])
        with closing(VectorCache(file, _CACHE_BYTES, model, digests, reporter)) as cache:
            vectors = encoder.recent_images.read(digests) | cache.read(digests)
            pending = {image.digest: image for image in images if image.digest not in vectors}
            with reporter.progress(f"{self.name}: images", len(pending)) as advance:
                for batch in _batches(list(pending), encoder.image_batch):
                    rows = encoder.embed_images([pending[digest] for digest in batch])
                    embedded = dict(zip(batch, rows, strict=True))
                    cache.write(embedded)
                    vectors |= embedded
                    advance(len(batch))
        encoder.recent_images.keep(vectors)
        return _stack([vectors[digest] for digest in digests])

    def _embed_texts(self, encoder: DualEncoder, texts: list[str], reporter: Reporter) -> Floats:
        """Embed each distinct text once, in batches of similar length to save padding."""
        vectors = encoder.recent_texts.read(texts)
        distinct = sorted((text for text in dict.fromkeys(texts) if text not in vectors), key=len)
        with reporter.progress(f"{self.name}: captions", len(distinct)) as advance:
            for batch in _batches(distinct, _TEXT_BATCH):
                vectors.update(zip(batch, encoder.embed_texts(batch), strict=True))
                advance(len(batch))
        encoder.recent_texts.keep(vectors)
        return _stack([vectors[text] for text in texts])


def _positive_cosine(first: Floats, second: Floats) -> Floats:
    """Return max(cosine, 0) of each pair of rows, which have unit length."""
    import numpy as np

    cosines: Floats = np.einsum("ij,ij->i", first, second)
    return cosines.clip(min=0)


def _image_score(images: Floats, captions: Floats) -> Floats:
    """Return 2.5 x max(cosine, 0), which can exceed 1."""
    return 2.5 * _positive_cosine(images, captions)


def _stack(rows: Sequence[Floats]) -> Floats:
    import numpy as np  # Listing the metrics does not load it.

    return np.stack(rows)


def _batches(items: list[str], size: int) -> list[list[str]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


class ClipScore(ImageTextMetric):
    """2.5 times the cosine of the image and the caption under CLIP, floored at 0.

    The caption is not cleaned, and the score can exceed 1. SigLIP2 must be a model of fixed
    resolution. Up to 500 MB of image embeddings are cached in
    `runs/.cache/metrics/clipscore/images.sqlite`.

    It matches the authors' script to 1.2e-7 with tiny random models, and transformers'
    `SiglipModel` with its Pillow processor to 9e-8 with the real siglip2-base-patch16-224 (6
    pairs).
    """

    name = "clipscore"
    leaderboard_column = LeaderboardColumn("CLIPScore", high=2.5)

    model: str = "openai/clip-vit-base-patch32"
    """CLIP, SigLIP or SigLIP2 in the format of transformers: a name on the hub, or a folder."""
    prefix: str = "A photo depicts"
    """Words put before every caption, as the metric's authors do. `prefix=` gives none."""

    def citations(self) -> list[Citation]:
        return super().citations() + works("hessel2021clipscore")

    def load_encoder(self, reporter: Reporter) -> DualEncoder:
        folder = fetch_model(self.model, reporter)
        from clefkit_plugins.metrics.clip_network import load_dual_encoder

        return load_dual_encoder(folder)

    def _prompt(self, text: str) -> str:
        return f"{self.prefix} {text}"


class RefClipScore(ClipScore):
    """The harmonic mean of CLIPScore and the caption's cosine with the reference under CLIP.

    That cosine is floored at 0, so the score is at most 1.43. It matches the authors' script to
    1.2e-7 with tiny random models.
    """

    name = "refclipscore"
    # Its top is the harmonic mean of 2.5 and 1.
    leaderboard_column = LeaderboardColumn("RefCLIPScore", high=10 / 7)

    def _compare(
        self, encoder: DualEncoder, evaluation: Evaluation[str], reporter: Reporter
    ) -> Iterable[float]:
        import numpy as np  # Listing the metrics does not load it.

        both = [*evaluation.predicted, *evaluation.gold]
        images, texts = self._embed(encoder, evaluation, both, reporter)
        captions, references = np.split(texts, 2)
        with_image = _image_score(images, captions)
        # Floored at 0 as in the paper. The authors' script omits the floor, and can divide by 0.
        with_reference = _positive_cosine(references, captions)
        total = with_image + with_reference
        return map(float, 2 * with_image * with_reference / np.where(total, total, 1))


class Similarity(ImageTextMetric):
    """2.5 times the cosine of the image and the caption under MedImageInsight, floored at 0.

    The caption is not cleaned, and the score can exceed 1. The organisers' own score is random (see
    `stochastic_depth`), so expect a close mean but other values for single images. Image embeddings
    are cached as for `clipscore`.

    It matches the organisers' script and a copy of the model's code to 3.7e-6 with tiny random
    models. The loader follows that code, and has not read the published files.
    """

    name = "similarity"
    leaderboard_column = LeaderboardColumn("Similarity", high=2.5)

    model: str = "lion-ai/MedImageInsights"
    """MedImageInsight: a name on the hub, or a folder with the same files."""
    stochastic_depth: bool = True
    """Skip layers of the image encoder at random, as the organisers do by leaving it in training
    mode. The draw is fixed for each image. Turn it off for the model's noise-free value."""
    zero_if_empty: bool = True
    """Give an empty caption 0, as the organisers do from 2026. In 2025 they embedded it like any
    other, and gave 1 if the reference was empty too."""

    def _score_empty(self, values: Iterable[float], evaluation: Evaluation[str]) -> list[float]:
        rows = zip(super()._score_empty(values, evaluation), evaluation.predicted, strict=True)
        return [0.0 if self.zero_if_empty and not caption else value for value, caption in rows]

    def load_encoder(self, reporter: Reporter) -> DualEncoder:
        from clefkit.nn import MedImageInsight

        release = MedImageInsight.RELEASE
        folder = fetch_model(
            self.model,
            reporter,
            weights=[f"{release}/{MedImageInsight.WEIGHTS}"],
            settings=[f"{release}/{MedImageInsight.CONFIG}", f"{release}/{_INSIGHT_TOKENIZER}/*"],
        )
        from clefkit_plugins.metrics.medimageinsight_network import InsightEncoders

        folder = MedImageInsight.release_in(folder)
        return InsightEncoders(folder, _INSIGHT_TOKENIZER, stochastic_depth=self.stochastic_depth)
