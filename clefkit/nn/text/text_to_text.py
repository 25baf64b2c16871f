"""The base of plugins that write a caption from a text, such as a draft. It loads no torch."""

import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from pydantic import Field, model_validator

from clefkit.api import (
    IN_THE_FOLDER,
    Context,
    DecodingOptions,
    DraftOptions,
    Plugin,
    PretrainedModel,
    Reporter,
    RewardOptions,
    TrainingData,
    UsageError,
    Weights,
    fetch_metrics,
    fitted_options,
    init_member,
    require_init,
)
from clefkit.api.systems import System

if TYPE_CHECKING:
    from clefkit.nn.text.seq2seq import Seq2Seq
    from clefkit.nn.text.tokenization import CaptionTokenizer

_FOLDER = "rewriter"


class Source(NamedTuple):
    """The text that is read for one image. The hints share the tokens that the drafts leave."""

    drafts: tuple[str, ...]
    hints: tuple[str, ...] = ()


class TextToText(DecodingOptions, RewardOptions, DraftOptions, System):
    """A sequence-to-sequence model that learns to write each image's caption from its `Source`.

    Inherit it before `PostProcessor` or `Ensembler`. Call `train_on` in `fit`, and `write_from` to
    predict. A subclass has all the options of `denoiser`. For neighbours' captions and a tagger's
    concepts, also inherit `HintOptions`, as `synthesizer` does.

        class FirstWords(TextToText, PostProcessor):
            def fit(self, data, drafts, folder, context):
                self.train_on(data, sources(drafts.of([*data.train, *data.tune])), folder, context)

            def revise(self, drafts, folder, context):
                return self.write_from(sources(drafts), folder, context)

        def sources(drafts):
            return [Source((" ".join(draft.split()[:10]),)) for draft in drafts.labels]
    """

    tasks = ("captions",)

    model: str = "facebook/bart-base"
    """A transformers encoder-decoder for text, such as BART or T5."""
    weights: Weights = "required"
    """The weights of `model`: `required`, `optional` (else random), `none`, or a local folder."""
    source_tokens: int = Field(default=128, ge=3, le=100_000)
    """Truncate the model's input to this many tokens."""
    pretrain_epochs: int = Field(default=0, ge=0, le=1_000_000)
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

    @model_validator(mode="after")
    def _check_start(self) -> Self:
        self.check_trained_start()
        return self

    def idle_options(self) -> dict[str, str]:
        idle = super().idle_options()
        if self.init:
            why = f"has no effect with init={self.init}, which brings its own model"
            idle |= dict.fromkeys(("model", "weights", "pretrain_epochs"), why)
        elif isinstance(self.weights, Path):
            idle["model"] = IN_THE_FOLDER
        return idle

    def carried_options(self) -> dict[str, Any]:
        if (start := init_member(self, _is_text_to_text)) is None:
            return super().carried_options()
        # Another plugin reads other sources, which need another length.
        own = ["source_tokens"] if start.plugin.name == self.name else []
        return fitted_options(start.plugin, ["model", "weights", *own])

    def models(self) -> list[PretrainedModel]:
        name = self.carried_options().get("model", self.model)
        weights, auto_class = self.init or self.weights, "AutoModelForSeq2SeqLM"
        return [PretrainedModel(name=name, weights=weights, auto_class=auto_class)]

    def metrics(self) -> list[str]:
        return self.training_metrics()

    def prepare(self, context: Context) -> None:
        fetch_metrics(self.metrics(), context)
        self._starting_model(context)

    def train_on(
        self, data: TrainingData, sources: Sequence[Source], folder: Path, context: Context
    ) -> None:
        """Train and store the model. `sources` are those of `data.train`, then of `data.tune`."""
        from clefkit.nn.text.seq2seq import Seq2SeqTrainer

        model = self._starting_model(context)
        model.text.adapt_to([example.caption for example in data.train])
        tokens = self._tokenize(sources, model.tokenizer, context)
        trainer = Seq2SeqTrainer(model, tokens, self, self.seed, data, context)
        if self.pretrain_epochs and not self.init:
            context.note("Training on noisy references.")
            trainer.pretrain(self.pretrain_epochs)
            context.note("Training on drafts.")
        trainer.run()
        model.text.save(folder / _FOLDER)

    def write_from(
        self, sources: Sequence[Source], folder: Path, context: Context
    ) -> Iterator[str]:
        """Yield a caption for each source. Equal sources, which are common, are decoded once."""
        from clefkit.nn.device import best_device
        from clefkit.nn.precision import choose_precision

        model = context.load_once("model", lambda: self._load(folder / _FOLDER).to(best_device()))
        tokens = dict(zip(sources, self._tokenize(sources, model.tokenizer, context), strict=True))
        seeds = [self._sampling_seed(source) for source in tokens]
        dtype = choose_precision("model", model, context)
        decoded = model.generate([*tokens.values()], self, dtype, seeds)
        captions: dict[Source, str] = {}
        for source in sources:
            if source not in captions:
                captions[source] = next(decoded)
            yield captions[source]

    def _starting_model(self, context: Context) -> "Seq2Seq":
        """Return the model of `init`, or else the pretrained one."""
        from transformers import AutoModelForSeq2SeqLM

        from clefkit.nn.text.models import fetch_text_model

        if start := require_init(self, _is_text_to_text, context):
            return self._load(start.folder / _FOLDER)
        folder = fetch_text_model(AutoModelForSeq2SeqLM, self.model, self.weights, context)
        model = self._load(folder)
        if self.pretrain_epochs and model.tokenizer.mask_id is None:
            raise UsageError(f"'{self.model}' has no mask token: set pretrain_epochs=0.")
        return model

    def _load(self, folder: Path) -> "Seq2Seq":
        """Read a model, and refuse lengths that it cannot take."""
        from clefkit.nn.text.models import TextModel
        from clefkit.nn.text.seq2seq import Seq2Seq

        model = Seq2Seq(TextModel.load(folder), self.source_tokens)
        for option in ("source_tokens", "train_tokens", "sample_tokens", "max_tokens"):
            model.check_length(option, getattr(self, option) or 0)
        return model

    def _tokenize(
        self, sources: Sequence[Source], tokenizer: "CaptionTokenizer", reporter: Reporter
    ) -> list[list[int]]:
        """Return each source's token IDs. Warn if drafts, or most hints, are truncated."""
        limit = self.source_tokens
        budget = limit - len(tokenizer.frame([], limit))
        rows, drafts_cut, hints_halved = [], 0, 0
        for source in sources:
            drafts = [tokenizer.encode(draft) for draft in source.drafts]
            drafts_cut += sum(map(len, drafts)) > budget
            row = _join_truncated(drafts, budget)
            hints = [tokenizer.encode(hint) for hint in source.hints]
            hints_halved += sum(map(len, hints)) > 2 * (budget - len(row))
            rows.append(row + _join_truncated(hints, budget - len(row)))
        if 2 * hints_halved > len(rows):
            reporter.warn(
                f"For most images, source_tokens={limit} leaves room for less than half of the "
                "concepts and similar captions. Raise it, or lower neighbours."
            )
        if drafts_cut:
            reporter.warn(
                f"The drafts of {drafts_cut:,} of {len(rows):,} images are longer than "
                f"source_tokens={limit}, and are truncated."
            )
        return rows

    def _sampling_seed(self, source: Source) -> int:
        """Return a seed from the text, so that a sample depends on no other source or order."""
        return random.Random(repr((self.seed, *source.drafts, *source.hints))).getrandbits(63)


def _is_text_to_text(plugin: Plugin) -> bool:
    return isinstance(plugin, TextToText)


def _join_truncated(parts: Sequence[Sequence[int]], budget: int) -> list[int]:
    """Join the parts within `budget` tokens, cutting the longest so none displaces the others."""
    cap = budget
    while sum(min(len(part), cap) for part in parts) > budget:
        cap -= 1
    return [token for part in parts for token in part[:cap]]
