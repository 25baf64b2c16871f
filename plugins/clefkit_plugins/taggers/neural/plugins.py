"""The plugin classes of the trained taggers.

Each imports its network inside its methods, so that listing plugins loads no torch.
"""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from numpy.typing import ArrayLike

from clefkit.api import (
    ConceptGradients,
    Concepts,
    ConceptScores,
    Context,
    ImageFile,
    PretrainedModel,
    TrainingData,
)
from clefkit_plugins.taggers.neural.options import (
    CnnOptions,
    ContrastiveOptions,
    ModalityOptions,
    MultitaskOptions,
)

if TYPE_CHECKING:
    from clefkit_plugins.taggers.neural.heads import Head


class Cnn(CnnOptions, ConceptGradients):
    """An image encoder, global pooling and a feed-forward head, trained on binary cross-entropy."""

    name = "cnn"

    def models(self) -> list[PretrainedModel]:
        weights = self.init or self.encoder or self.weights
        layers = self.freeze_layers
        return self.stated_backbone(weights=weights, trained=not self.freeze, frozen_layers=layers)

    def prepare(self, context: Context) -> None:
        from clefkit_plugins.taggers.neural import training, warm_start

        training.prepare_backbone(self, warm_start.find_init(self, context), context)

    def fit(self, data: TrainingData, folder: Path, context: Context) -> None:
        from clefkit_plugins.taggers.neural import cnn

        cnn.fit(self, data, folder, context)

    def score(
        self, images: Sequence[ImageFile], folder: Path, context: Context
    ) -> Iterable[ArrayLike]:
        from clefkit_plugins.taggers.neural import training

        return training.score_images(self._load_head(folder), images, folder, context)

    def concept_maps(
        self, image: ImageFile, columns: Sequence[int], folder: Path, context: Context
    ) -> ArrayLike | None:
        from clefkit_plugins.taggers.neural import training

        return training.concept_maps(self._load_head, image, columns, folder, context)

    def _load_head(self, folder: Path) -> "Head":
        from clefkit_plugins.taggers.neural import cnn

        return cnn.load(self, folder)


class EffNet(Cnn):
    """`cnn` on EfficientNet-B0, the best single tagger of the 2023 paper."""

    name = "effnet"
    backbone: str = "efficientnet_b0.ra_in1k"


class EffNetV2(Cnn):
    """`cnn` on EfficientNetV2-B0, a member of the union that won in 2023."""

    name = "effnet-v2"
    backbone: str = "tf_efficientnetv2_b0.in1k"


class DenseNet(Cnn):
    """`cnn` on DenseNet-121, a member of the union that won in 2023."""

    name = "densenet"
    backbone: str = "densenet121.ra_in1k"


class Multitask(MultitaskOptions, Cnn):
    """One backbone with two heads: a softmax over the modalities, and sigmoids for the rest."""

    name = "multitask"

    def fit(self, data: TrainingData, folder: Path, context: Context) -> None:
        from clefkit_plugins.taggers.neural import multitask

        multitask.fit(self, data, folder, context)

    def _load_head(self, folder: Path) -> "Head":
        from clefkit_plugins.taggers.neural import multitask

        return multitask.load(self, folder)


class PerModality(ModalityOptions, Cnn):
    """A `cnn` for each modality, and a general one that routes images to them and tags the rest."""

    name = "per-modality"

    def fit(self, data: TrainingData, folder: Path, context: Context) -> None:
        from clefkit_plugins.taggers.neural import per_modality

        per_modality.fit(self, data, folder, context)

    def score(
        self, images: Sequence[ImageFile], folder: Path, context: Context
    ) -> Iterable[ArrayLike]:
        from clefkit_plugins.taggers.neural import per_modality

        return per_modality.score(self, images, folder, context)

    def concept_maps(
        self, image: ImageFile, columns: Sequence[int], folder: Path, context: Context
    ) -> ArrayLike | None:
        from clefkit_plugins.taggers.neural import per_modality

        return per_modality.concept_maps(self, image, columns, folder, context)


class Contrastive(ContrastiveOptions, Cnn):
    """Embeds images and concepts in one space. A concept starts as BERT's embedding of its name."""

    name = "contrastive"

    def models(self) -> list[PretrainedModel]:
        text = PretrainedModel(
            name=self.text_model,
            weights=self.text_weights,
            name_option="text_model",
            weights_option="text_weights",
            auto_class="AutoModel",
            alone=True,  # The names are embedded once, before the training.
        )
        return super().models() + ([] if self.text_weights == "none" else [text])

    def prepare(self, context: Context) -> None:
        from clefkit_plugins.taggers.neural.concept_vectors import fetch_name_encoder

        fetch_name_encoder(self.text_model, self.text_weights, context)
        super().prepare(context)

    def fit(self, data: TrainingData, folder: Path, context: Context) -> None:
        from clefkit_plugins.taggers.neural import contrastive

        contrastive.fit(self, data, folder, context)

    def _load_head(self, folder: Path) -> "Head":
        from clefkit_plugins.taggers.neural import contrastive

        return contrastive.load(self, folder)

    def tune(self, scores: ConceptScores, gold: Sequence[Concepts]) -> Mapping[str, Any]:
        if self._learns_k and self.decide == "threshold" and self.threshold == "auto":
            # The head shifts an image's scores so that exactly its top k lie above 0.5.
            return self.model_copy(update={"threshold": 0.5}).tune(scores, gold)
        return super().tune(scores, gold)
