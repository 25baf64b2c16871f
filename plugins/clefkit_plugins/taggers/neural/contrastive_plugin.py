"""The contrastive tagger: Kaliosis et al., AUEB NLP Group at ImageCLEFmedical Caption 2023."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from numpy.typing import ArrayLike
from pydantic import Field

from clefkit.api import (
    Concepts,
    ConceptScores,
    Context,
    ImageFile,
    PretrainedModel,
    TrainingData,
    Weights,
)
from clefkit_plugins.taggers.neural.plugins import Cnn
from clefkit_plugins.text.pretrained import transformers_model


class Contrastive(Cnn):
    """Embeds images near their concepts, whose vectors start as BERT's for the concepts' names."""

    name = "contrastive"

    text_model: str = "google-bert/bert-base-uncased"
    """The transformers encoder that embeds the names in cui_mapping.csv."""
    text_weights: Weights = "required"
    """Its weights: `required`, `optional` (else random), `none`, or a local folder."""
    temperature: float = Field(default=0.1, gt=0)
    """The cosines of images and concepts are divided by this."""
    mixed: bool = False
    """Also train a classifier head, and mix its probabilities in by a learned weight."""
    learn_k: bool | Literal["auto"] = "auto"
    """Assign an image its top k concepts, with k from a regressor; `auto` does unless `mixed`."""

    def models(self) -> list[str]:
        from_hub = self.text_weights in ("required", "optional")
        return [*super().models(), *([self.text_model] if from_hub else [])]

    def pretrained_models(self) -> list[PretrainedModel]:
        text = transformers_model(self.text_model, self.text_weights, "text_model", "text_weights")
        return [*super().pretrained_models(), text]

    def prepare(self, context: Context) -> None:
        from clefkit_plugins.taggers.neural.concept_vectors import fetch_name_encoder

        fetch_name_encoder(self.text_model, self.text_weights, context)
        super().prepare(context)

    def fit(self, data: TrainingData, folder: Path, context: Context) -> None:
        from clefkit_plugins.taggers.neural import contrastive

        contrastive.fit(self, data, folder, context)

    def score(
        self, images: Sequence[ImageFile], folder: Path, context: Context
    ) -> Iterable[ArrayLike]:
        from clefkit_plugins.taggers.neural import contrastive

        return contrastive.score(self, images, folder, context)

    def tune(self, scores: ConceptScores, gold: Sequence[Concepts]) -> Mapping[str, Any]:
        if self._learns_k and self.decide == "threshold" and self.threshold == "auto":
            # Exactly the top k of an image's scores lie above one half.
            return self.model_copy(update={"threshold": 0.5}).tune(scores, gold)
        return super().tune(scores, gold)

    @property
    def _learns_k(self) -> bool:
        return not self.mixed if self.learn_k == "auto" else self.learn_k
