"""The options and the input of the sequence-to-sequence model. This module loads no torch."""

from pathlib import Path
from typing import NamedTuple

from pydantic import Field

from clefkit.api import IN_THE_FOLDER, DecodingOptions, DraftOptions, TrainingOptions, Weights


class Source(NamedTuple):
    """The encoder's input for one image. The hints share the tokens that the drafts leave free."""

    drafts: tuple[str, ...]
    hints: tuple[str, ...] = ()


class Seq2SeqOptions(DecodingOptions, TrainingOptions, DraftOptions):
    model: str = "facebook/bart-base"
    """A transformers encoder-decoder for text, such as BART or T5."""
    weights: Weights = "required"
    """The weights of `model`: `required`, `optional` (else random), `none`, or a local folder."""
    source_tokens: int = Field(default=128, ge=3)
    """Truncate the model's input to this many tokens."""
    train_tokens: int = Field(default=80, ge=1)
    """Truncate the reference captions to this many tokens in training."""
    pretrain_epochs: int = Field(default=0, ge=0)
    """First train for at most this many epochs to restore the references from BART's noises."""
    seed: int = Field(default=0, ge=0, lt=2**31)
    """The random seed of training and sampling."""

    epochs: int = 5
    patience: int = 2
    batch_size: int = 16
    lr: float = 5e-5
    clip_norm: float | None = 1.0
    beams: int = 3
    no_repeat_ngram: int = 3

    def idle_options(self) -> dict[str, str]:
        keys = ["model"] if isinstance(self.weights, Path) else []
        return super().idle_options() | dict.fromkeys(keys, IN_THE_FOLDER)
