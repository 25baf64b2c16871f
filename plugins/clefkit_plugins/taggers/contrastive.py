"""The `contrastive` tagger: images and concepts embedded in one space.

Kaliosis et al., AUEB NLP Group at ImageCLEFmedical Caption 2023, section 3.1.3.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field, model_validator

from clefkit.api import (
    IN_THE_FOLDER,
    Concepts,
    ConceptScores,
    Context,
    PretrainedModel,
    TrainingData,
    Weights,
)
from clefkit_plugins.taggers.cnn import Cnn

if TYPE_CHECKING:
    from torch import Tensor

    from clefkit_plugins.taggers.contrastive_head import ContrastiveHead


class Contrastive(Cnn):
    """Embeds images and concepts in one space. A concept starts as BERT's embedding of its name.

    It is section 3.1.3 of Kaliosis et al. (2023). Each concept's vector is trained, and starts as
    the mean of its name's token embeddings, less the mean over all names. `text_weights=none` needs
    neither names nor a text model. A logit is the cosine of the image's and the concept's vectors,
    divided by `temperature`, plus a bias for the concept. The paper has no such bias.

    The default is the paper's mixed form, which averages the contrastive loss with the loss of the
    mixed probabilities. The paper's plain form is `mixed=false,learn_k=true`: a small regressor
    predicts each image's number of concepts, k, from its cosines with all concepts. The scores are
    shifted so that exactly the top k lie above 0.5, which is then the default threshold.
    """

    name = "contrastive"

    text_model: str = "google-bert/bert-base-uncased"
    """The transformers encoder that embeds the concept names in cui_mapping.csv."""
    text_weights: Weights = "required"
    """The text model's weights: `required`, `optional` (else random), `none`, or a local folder."""
    temperature: float = Field(default=0.1, gt=0)
    """The cosine similarity of an image and a concept is divided by this."""
    mixed: bool = True
    """Also train a classifier head, and mix its probabilities in by a learned weight."""
    learn_k: bool | Literal["auto"] = False
    """Assign an image its top k concepts, with k from a regressor. `auto` is on unless `mixed`."""

    @model_validator(mode="before")
    @classmethod
    def _threshold_with_learned_k(cls, options: Any) -> Any:
        """Make the threshold rule the default with `learn_k`, as the regressor acts through it."""
        stated = options.get("learn_k", False) if isinstance(options, dict) else False
        is_off = str(stated).lower() in ("false", "no", "off", "0")
        return options if is_off or "decide" in options else {"threshold": "auto"} | options

    def idle_options(self) -> dict[str, str]:
        idle = super().idle_options()
        if self.text_weights == "none":
            idle["text_model"] = "has no effect with text_weights=none, which embeds no names"
        elif isinstance(self.text_weights, Path):
            idle["text_model"] = IN_THE_FOLDER
        return idle

    def models(self) -> list[PretrainedModel]:
        text = PretrainedModel(
            name=self.text_model,
            weights=self.text_weights,
            name_option="text_model",
            weights_option="text_weights",
            auto_class="AutoModel",
        )
        return super().models() + ([] if self.text_weights == "none" else [text])

    def prepare(self, context: Context) -> None:
        from clefkit_plugins.taggers.contrastive_head import fetch_name_encoder

        fetch_name_encoder(self.text_model, self.text_weights, context)
        super().prepare(context)

    def starting_tensors(self, data: TrainingData, context: Context) -> "dict[str, Tensor]":
        from clefkit_plugins.taggers.contrastive_head import concept_vectors

        vectors = concept_vectors(self.text_model, self.text_weights, data, self.seed, context)
        return {"vectors": vectors}

    def make_head(
        self, width: int, concepts: Concepts, vectors: "Tensor | None" = None
    ) -> "ContrastiveHead":
        from clefkit_plugins.taggers.contrastive_head import ContrastiveHead, CountRegressor

        assert vectors is not None
        layers = partial(self.feed_forward, width)
        return ContrastiveHead(
            vectors,
            self.temperature,
            projection=layers(vectors.shape[1]),
            classifier=layers(len(concepts)) if self.mixed else None,
            counter=(
                CountRegressor(len(concepts), self.batch_size, self.seed)
                if self._learns_k
                else None
            ),
        )

    def tune(self, scores: ConceptScores, gold: Sequence[Concepts]) -> Mapping[str, Any]:
        if self._learns_k and self.decide == "threshold" and self.threshold == "auto":
            # The head shifts an image's scores so that exactly its top k lie above 0.5.
            return self.model_copy(update={"threshold": 0.5}).tune(scores, gold)
        return super().tune(scores, gold)

    @property
    def _learns_k(self) -> bool:
        return not self.mixed if self.learn_k == "auto" else self.learn_k
