"""`cnn-rnn`, and `encoder-decoder` with its presets. Torch is loaded only when they run.

Kaliosis et al., AUEB NLP Group at ImageCLEFmedical Caption 2023: 3.2.1 is `cnn-rnn`, after Show and
Tell (Vinyals et al., 2015), and 3.2.2 is `vit-gpt2`. Nicolson et al., AEHRC CSIRO at ImageCLEFmed
Caption 2021: 3.1 and 3.2 are `vit-pubmedbert`.
"""

from collections.abc import Iterable, Sequence
from pathlib import Path

from numpy.typing import ArrayLike

from clefkit.api import (
    Context,
    ImageFile,
    PhraseGradients,
    PretrainedModel,
    TrainingData,
    concept_names,
)
from clefkit_plugins.captioners.neural.options import (
    CaptionerOptions,
    GruOptions,
    TransformerOptions,
)


class NeuralCaptioner(CaptionerOptions, PhraseGradients):
    """An image encoder and a text decoder."""

    def models(self) -> list[PretrainedModel]:
        config, weights = self.encoder_config(), self.init or self.encoder or self.weights
        return self.stated_backbone(
            weights=weights, trained=not config.freeze, alone=config.is_cacheable
        )

    def metrics(self) -> list[str]:
        return self.training_metrics()

    def prepare(self, context: Context) -> None:
        from clefkit_plugins.captioners.neural import training

        if self.concepts is not None:
            concept_names(self.concepts, context)
        training.prepare(self, context)

    def fit(self, data: TrainingData, folder: Path, context: Context) -> None:
        from clefkit_plugins.captioners.neural import training

        training.fit(self, data, folder, context)

    def caption(
        self, images: Sequence[ImageFile], folder: Path, context: Context
    ) -> Iterable[list[str]]:
        from clefkit.nn import ConceptGuide, best_device
        from clefkit_plugins.captioners.neural.model import CaptionModel

        model = context.load_once(
            "model", lambda: CaptionModel.load(self, folder).to(best_device()).eval()
        )
        dmmcs = None
        if (tagger := self.concepts) is not None:
            dmmcs = ConceptGuide(
                images, model.lexicon(), folder, tagger, self.concept_weight, self.revision, context
            )
        return model.generate(images, self, context, candidates=self.candidates, dmmcs=dmmcs)

    def phrase_probabilities(
        self,
        images: Sequence[ImageFile],
        caption: str,
        spans: Sequence[tuple[int, int]],
        folder: Path,
        context: Context,
    ) -> ArrayLike:
        from clefkit_plugins.captioners.neural import gradients

        return gradients.phrase_probabilities(self, images, caption, spans, folder, context)

    def phrase_maps(
        self,
        image: ImageFile,
        caption: str,
        spans: Sequence[tuple[int, int]],
        folder: Path,
        context: Context,
    ) -> ArrayLike | None:
        from clefkit_plugins.captioners.neural import gradients

        return gradients.phrase_maps(self, image, caption, spans, folder, context)


class CnnRnn(GruOptions, NeuralCaptioner):
    """A word-level GRU on the cached features of a frozen backbone."""

    name = "cnn-rnn"

    epochs: int = 12
    lr: float = 2e-3
    clip_norm: float | None = 1.0
    beams: int = 3
    no_repeat_ngram: int = 3


class EncoderDecoder(TransformerOptions, NeuralCaptioner):
    """A GPT-2 or BERT style language model that attends to the patches of any backbone."""

    name = "encoder-decoder"

    backbone: str = "facebook/dinov2-small"
    lr: float = 1e-4
    clip_norm: float | None = 1.0
    beams: int = 2
    repetition_penalty: float = 3.0
    no_repeat_ngram: int = 3

    def models(self) -> list[PretrainedModel]:
        decoder = PretrainedModel(
            name=self.decoder,
            weights=self.init or self.decoder_source,
            name_option="decoder",
            weights_option="decoder_weights",
            auto_class="AutoModelForCausalLM",
            overrides={"is_decoder": True, "add_cross_attention": True},
            trained=True,
        )
        return [*super().models(), decoder]


class VitGpt2(EncoderDecoder):
    """`encoder-decoder` as AUEB ran it in 2023: ViT-Base, GPT-2, rotation and five beams."""

    name = "vit-gpt2"

    backbone: str = "google/vit-base-patch16-224"
    decoder: str = "openai-community/gpt2"
    rotate: float = 30.0
    lr: float = 5e-5
    beams: int = 5
    length_penalty: float = 0.0
    repetition_penalty: float = 1.2


class VitPubMedBert(EncoderDecoder):
    """`encoder-decoder` as CSIRO ran it in 2021: ViT-Base at 384 px, PubMedBERT and eight beams."""

    name = "vit-pubmedbert"

    backbone: str = "google/vit-base-patch16-384"
    decoder: str = "microsoft/BiomedNLP-BiomedBERT-base-uncased-abstract-fulltext"
    short_side: int | None = 416
    epochs: int = 200
    patience: int = 5
    stop_on: str = "bleu"
    batch_size: int = 64
    lr: float = 5e-5
    lr_decay: float = 1.0
    warmup_steps: int = 10_000
    weight_decay: float = 0.01
    clip_norm: float | None = None
    train_tokens: int = 128
    beams: int = 8
    repetition_penalty: float = 1.0
    max_tokens: int = 128
