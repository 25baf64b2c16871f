"""CLIPScore and RefCLIPScore: Hessel et al. 2021, https://arxiv.org/abs/2104.08718."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from clefkit.api import Evaluation, Reporter
from clefkit_plugins.metrics.hub import fetch_model
from clefkit_plugins.metrics.image_text.base import ImageTextMetric, image_score, positive_cosine

if TYPE_CHECKING:
    from clefkit_plugins.metrics.image_text.dual_encoder import DualEncoder


class ClipScore(ImageTextMetric):
    """2.5 times the cosine of the image and the caption under CLIP, floored at 0."""

    name = "clipscore"

    model: str = "openai/clip-vit-base-patch32"
    """A CLIP model in the format of transformers: a name on the hub, or a folder."""
    prefix: str = "A photo depicts"
    """Words put before every caption, as the metric's authors do."""

    def load_encoder(self, reporter: Reporter) -> "DualEncoder":
        folder = fetch_model(self.model, reporter)
        from clefkit_plugins.metrics.image_text.clip import Clip

        return Clip(folder)

    def _prompt(self, text: str) -> str:
        return f"{self.prefix} {text}"


class RefClipScore(ClipScore):
    """The harmonic mean of CLIPScore and the caption's cosine with the reference under CLIP."""

    name = "refclipscore"

    def _compare(
        self, encoder: "DualEncoder", evaluation: Evaluation[str], reporter: Reporter
    ) -> Iterable[float]:
        import numpy as np  # Listing the metrics does not load it.

        both = [*evaluation.predicted, *evaluation.gold]
        images, texts = self._embed(encoder, evaluation, both, reporter)
        captions, references = np.split(texts, 2)
        with_image = image_score(images, captions)
        # Floored at 0 as in the paper. The authors' script omits the floor, and can divide by 0.
        with_reference = positive_cosine(references, captions)
        total = with_image + with_reference
        return map(float, 2 * with_image * with_reference / np.where(total, total, 1))
