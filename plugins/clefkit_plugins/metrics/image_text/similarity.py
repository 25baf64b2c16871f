"""The image-caption similarity of 2025 and 2026, under MedImageInsight."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from clefkit.api import Evaluation, Reporter
from clefkit_plugins.metrics.hub import fetch_model
from clefkit_plugins.metrics.image_text.base import ImageTextMetric

if TYPE_CHECKING:
    from clefkit_plugins.metrics.image_text.dual_encoder import DualEncoder

_RELEASE = "2024.09.27"
_CONFIG = "config.yaml"
_TOKENIZER = "language_model/clip_tokenizer_4.16.2"
# The misspelt name is the published one. The file is safetensors, and holds both encoders.
_WEIGHTS = "vision_model/medimageinsigt-v1.0.0.pt"


class Similarity(ImageTextMetric):
    """2.5 times the cosine of the image and the caption under MedImageInsight, floored at 0."""

    name = "similarity"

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

    def load_encoder(self, reporter: Reporter) -> "DualEncoder":
        folder = fetch_model(
            self.model,
            reporter,
            weights=[f"{_RELEASE}/{_WEIGHTS}"],
            settings=[f"{_RELEASE}/{_CONFIG}", f"{_RELEASE}/{_TOKENIZER}/*"],
        )
        if (folder / _RELEASE).is_dir():
            folder /= _RELEASE
        from clefkit_plugins.metrics.image_text.medimageinsight import MedImageInsight

        return MedImageInsight(
            config=folder / _CONFIG,
            tokenizer=folder / _TOKENIZER,
            weights=folder / _WEIGHTS,
            stochastic_depth=self.stochastic_depth,
        )
