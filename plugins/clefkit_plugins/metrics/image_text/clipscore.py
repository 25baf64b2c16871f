"""CLIPScore and RefCLIPScore: Hessel et al. 2021, https://arxiv.org/abs/2104.08718."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from clefkit.api import Evaluation, Reporter
from clefkit_plugins.metrics.hub import fetch_model
from clefkit_plugins.metrics.image_text.base import Floats, ImageTextMetric, agreement, image_score

if TYPE_CHECKING:
    from clefkit_plugins.metrics.image_text.dual_encoder import DualEncoder


class ClipScore(ImageTextMetric):
    """2.5 times the cosine of the image and the caption under CLIP, floored at 0."""

    name = "clipscore"

    model: str = "openai/clip-vit-base-patch32"
    """A CLIP model in the format of transformers: a name on the hub, or a folder."""
    prefix: str = "A photo depicts"
    """Words put before every caption, as the metric's authors do."""

    def model_sources(self) -> dict[str, str]:
        return {"model": self.model}

    def load_encoder(self, reporter: Reporter) -> "DualEncoder":
        folder = fetch_model(self.model, reporter)
        from clefkit_plugins.metrics.image_text.clip import Clip

        return Clip(folder)

    def compare_with(
        self, encoder: "DualEncoder", evaluation: Evaluation[str], reporter: Reporter
    ) -> Iterable[float]:
        images, captions = self._embed(encoder, evaluation, evaluation.predicted, reporter)
        return map(float, image_score(images, captions))

    def _embed(
        self,
        encoder: "DualEncoder",
        evaluation: Evaluation[str],
        texts: Sequence[str],
        reporter: Reporter,
    ) -> tuple[Floats, Floats]:
        prompts = [f"{self.prefix} {text}" for text in texts]
        return (
            self.embed_images(encoder, evaluation, reporter),
            self.embed_texts(encoder, prompts, reporter),
        )


class RefClipScore(ClipScore):
    """The harmonic mean of CLIPScore and the caption's cosine with the reference under CLIP."""

    name = "refclipscore"

    def compare_with(
        self, encoder: "DualEncoder", evaluation: Evaluation[str], reporter: Reporter
    ) -> Iterable[float]:
        images, texts = self._embed(
            encoder, evaluation, [*evaluation.predicted, *evaluation.gold], reporter
        )
        captions, references = np.split(texts, 2)
        with_image = image_score(images, captions)
        # Floored as in the paper. The authors' script omits that, and can then divide by 0.
        with_reference = agreement(references, captions)
        total = with_image + with_reference
        return map(float, 2 * with_image * with_reference / np.where(total, total, 1))
