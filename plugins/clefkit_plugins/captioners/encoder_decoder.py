"""`encoder-decoder` and its presets.

`vit-gpt2` is Kaliosis et al., AUEB NLP Group at ImageCLEFmedical Caption 2023, 3.2.2.
`vit-pubmedbert` is Nicolson et al., AEHRC CSIRO at ImageCLEFmed Caption 2021, 3.1 and 3.2.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field

from clefkit.api import (
    IN_THE_FOLDER,
    Citation,
    Context,
    PretrainedModel,
    Weights,
    fitted_options,
    init_member,
)
from clefkit.nn import BackboneCaptioner
from clefkit_plugins.bibliography import AUEB_2023, works

if TYPE_CHECKING:
    from clefkit.nn import Decoder

# Without these flags, BERT would attend to later tokens and not to the image.
_CROSS_ATTENTION = {"is_decoder": True, "add_cross_attention": True}


class EncoderDecoder(BackboneCaptioner):
    """A GPT-2 or BERT style language model that attends to the patches of any backbone.

    The cross-attention starts untrained. With an uncased model, each word's case is restored from
    the training captions. The backbone is trained too, which needs a GPU. With `freeze=true` its
    output is cached: for DINOv2-small, 395 kB an image, or 26 kB with `pool_to=4`. `pool_to=1`
    shares the taggers' features. These options train on a CPU:
    `freeze=true,pool_to=1,epochs=1,batch_size=16,lr=3e-4,train_tokens=40`.

    After so little training, a language model tends to write lists or to stop early. The default
    `repetition_penalty` counters the lists, and `min_tokens=18` the early stops.
    """

    name = "encoder-decoder"
    design = (*BackboneCaptioner.design, "decoder")

    decoder: str = "distilbert/distilgpt2"
    """A transformers model that can take cross-attention, such as GPT-2, BERT or RoBERTa."""
    decoder_weights: Literal["auto"] | Weights = Field(default="auto", union_mode="left_to_right")
    """As `weights`, for the decoder; `auto` follows `weights`, unless that is a path."""

    backbone: str = "facebook/dinov2-small"
    lr: float = 1e-4
    clip_norm: float | None = 1.0
    beams: int = 2
    repetition_penalty: float = 3.0
    no_repeat_ngram: int = 3

    def idle_options(self) -> dict[str, str]:
        idle = super().idle_options()
        why = "has no effect, as the decoder brings its own tokenizer"
        idle |= dict.fromkeys(("min_count", "max_vocabulary"), why)
        if self.init:
            idle["decoder_weights"] = idle["decoder"]
        elif self.decoder_weights == "auto":  # `weights` then serves the decoder too.
            idle.pop("weights", None)
        elif isinstance(self.decoder_weights, Path):
            idle["decoder"] = IN_THE_FOLDER
        return idle

    def carried_options(self) -> dict[str, Any]:
        carried = super().carried_options()
        if start := init_member(self, lambda other: isinstance(other, EncoderDecoder)):
            carried |= fitted_options(start.plugin, ["decoder_weights"])
        elif self.decoder_weights == "auto":
            carried.pop("weights", None)
        return carried

    def models(self) -> Sequence[PretrainedModel]:
        return [*super().models(), self._language_model()]

    def citations(self) -> list[Citation]:
        return super().citations() + works("rothe2020checkpoints")

    def prepare(self, context: Context) -> None:
        from clefkit_plugins.captioners.encoder_decoder_network import TransformerDecoder

        super().prepare(context)
        if self.init is None:
            decoder = TransformerDecoder.fetch(
                self.decoder, self._source, _CROSS_ATTENTION, (1, 1), context
            )
            decoder.check_length("train_tokens", self.train_tokens)
            decoder.check_length("max_tokens", self.max_tokens)

    def new_decoder(
        self, shape: Sequence[int], captions: Sequence[str], context: Context
    ) -> "Decoder":
        from clefkit_plugins.captioners.encoder_decoder_network import TransformerDecoder

        decoder = TransformerDecoder.fetch(
            self.decoder, self._source, _CROSS_ATTENTION, shape, context, self.seed
        )
        return decoder.adapted_to(captions)

    def load_decoder(self, shape: Sequence[int], folder: Path) -> "Decoder":
        from clefkit_plugins.captioners.encoder_decoder_network import TransformerDecoder

        return TransformerDecoder.load(shape, folder)

    @property
    def _source(self) -> Weights:
        """Where the decoder's weights come from."""
        if self.decoder_weights != "auto":
            return self.decoder_weights
        return "required" if isinstance(self.weights, Path) else self.weights

    def _language_model(self) -> PretrainedModel:
        return PretrainedModel(
            name=self.decoder,
            weights=self.init or self._source,
            name_option="decoder",
            weights_option="decoder_weights",
            auto_class="AutoModelForCausalLM",
        )


class VitGpt2(EncoderDecoder):
    """`encoder-decoder` as AUEB ran it in 2023: ViT-Base, GPT-2, rotation and five beams.

    The learning rate and the repetition penalty, which the paper does not give, are clefkit's. So
    is the blocking of repeated trigrams.
    """

    name = "vit-gpt2"

    backbone: str = "google/vit-base-patch16-224"
    decoder: str = "openai-community/gpt2"
    rotate: float = 30.0
    lr: float = 5e-5
    beams: int = 5
    length_penalty: float = 0.0
    repetition_penalty: float = 1.2

    def citations(self) -> list[Citation]:
        return super().citations() + works(AUEB_2023)


class VitPubMedBert(EncoderDecoder):
    """`encoder-decoder` as CSIRO ran it in 2021: ViT-Base at 384 px, PubMedBERT and eight beams.

    The paper gives no limit on epochs. If the batch does not fit in memory, raise `accumulate`.

    Two of CSIRO's submissions pre-trained with an L2 term of 0.5 or 0.9, for the medical encoder
    and the captioner. The paper does not give its form. `weight_decay=0.9` treats it as AdamW's
    decay, and works for taggers too. `l2` adds it to the loss, and needs far smaller values.
    """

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

    def citations(self) -> list[Citation]:
        return super().citations() + works("nicolson2021csiro")
