"""What the denoiser, synthesizer and fuser share. They differ only in the text that they read."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from pydantic import Field

from clefkit.api import (
    Context,
    DraftOptions,
    PretrainedModel,
    TrainingData,
    TrainingOptions,
    Weights,
)
from clefkit_plugins.generation.options import DecodingOptions
from clefkit_plugins.text.pretrained import transformers_model


class Source(NamedTuple):
    """What the model reads for one image. The hints share the room that the drafts leave."""

    drafts: tuple[str, ...]
    hints: tuple[str, ...] = ()


class Rewriting(DecodingOptions, TrainingOptions, DraftOptions):
    """Trains a sequence-to-sequence model to write captions. Inherit it before a plugin kind."""

    model: str = "facebook/bart-base"
    """A transformers encoder-decoder for text, such as BART or T5."""
    weights: Weights = "required"
    """The weights of `model`: `required`, `optional` (else random), `none`, or a local folder."""
    source_tokens: int = Field(default=128, ge=3)
    """Cut the text that the model reads to this many tokens."""
    train_tokens: int = Field(default=80, ge=1)
    """Cut captions to this many tokens in training."""
    pretrain_epochs: int = Field(default=0, ge=0)
    """First train for at most this many epochs to restore the references from BART's noises."""
    seed: int = Field(default=0, ge=0, lt=2**31)
    """Seed of all that is random."""

    epochs: int = 5
    patience: int = 2
    batch_size: int = 16
    lr: float = 5e-5
    clip_norm: float | None = 1.0
    beams: int = 3
    no_repeat_ngram: int = 3

    def models(self) -> list[str]:
        return [] if isinstance(self.weights, Path) else [self.model]

    def pretrained_models(self) -> list[PretrainedModel]:
        return [transformers_model(self.model, self.weights, "model", "weights")]

    def prepare(self, context: Context) -> None:
        from clefkit_plugins.seq2seq import training as rewriter_training

        rewriter_training.prepare(self, context)

    def _learn(
        self, data: TrainingData, sources: Sequence[Source], folder: Path, context: Context
    ) -> None:
        """Learn from the sources of `data.train`, followed by those of `data.tune`."""
        from clefkit_plugins.seq2seq import training as rewriter_training

        rewriter_training.fit(self, data, sources, context).save(folder)

    def _write(self, sources: Sequence[Source], folder: Path, context: Context) -> Iterable[str]:
        from clefkit.nn import best_device
        from clefkit_plugins.seq2seq.model import Rewriter

        return Rewriter.load(self, folder).to(best_device()).write(sources, context)
