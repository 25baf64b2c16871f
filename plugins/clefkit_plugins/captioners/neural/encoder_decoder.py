"""A vision encoder and a pretrained language model, joined by new cross-attention.

Kaliosis et al., AUEB NLP Group at ImageCLEFmedical Caption 2023, 3.2.2; and Nicolson et al., AEHRC
CSIRO at ImageCLEFmed Caption 2021, 3.1 and 3.2.
"""

from pathlib import Path
from typing import TYPE_CHECKING, Literal

from pydantic import Field

from clefkit.api import PretrainedModel, Weights
from clefkit_plugins.captioners.neural.plugins import TrainedCaptioner, View
from clefkit_plugins.text.pretrained import transformers_model

if TYPE_CHECKING:
    from clefkit_plugins.captioners.neural.decoder import Decoder


class EncoderDecoder(TrainedCaptioner):
    """A GPT-2 or BERT style language model that attends to the patches of any backbone."""

    name = "encoder-decoder"
    design = (*TrainedCaptioner.design, "decoder", "pool_to", "short_side")

    decoder: str = "distilbert/distilgpt2"
    """A transformers model that can take cross-attention, such as GPT-2, BERT or RoBERTa."""
    decoder_weights: Literal["auto"] | Weights = Field(default="auto", union_mode="left_to_right")
    """As `weights`, for the decoder; `auto` follows `weights`, unless that is a path."""
    freeze: bool = False
    """Leave the backbone as it is. Its output is then cached, if there is no augmentation."""
    pool_to: int | None = Field(default=None, ge=1)
    """Average the patches down to this many on each side; 1 is the cheapest."""
    short_side: int | None = Field(default=None, ge=16)
    """Scale the shorter side to this, and crop: at random in training, else in the centre."""
    rotate: float = Field(default=0.0, ge=0, le=180)
    """Augment: turn training images by up to this many degrees."""

    backbone: str = "facebook/dinov2-small"
    lr: float = 1e-4
    clip_norm: float | None = 1.0
    beams: int = 2
    repetition_penalty: float = 3.0
    no_repeat_ngram: int = 3

    @property
    def decoder_source(self) -> Weights:
        if self.decoder_weights != "auto":
            return self.decoder_weights
        return "required" if isinstance(self.weights, Path) else self.weights

    def models(self) -> list[str]:
        from_hub = self.init is None and not isinstance(self.decoder_source, Path)
        return super().models() + ([self.decoder] if from_hub else [])

    def pretrained_models(self) -> list[PretrainedModel]:
        weights = self.init or self.decoder_source
        decoder = transformers_model(self.decoder, weights, "decoder", "decoder_weights")
        return [*super().pretrained_models(), decoder]

    def view(self) -> View:
        return View(
            freeze=self.freeze, pool_to=self.pool_to, short_side=self.short_side, rotate=self.rotate
        )

    def decoder_class(self) -> "type[Decoder]":
        from clefkit_plugins.captioners.neural.transformer import TransformerDecoder

        return TransformerDecoder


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
