"""Rewrites a draft, given the captions of similar images and a tagger's concepts as hints."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from clefkit.api import (
    BackboneOptions,
    Citation,
    Context,
    FinishedRun,
    PostProcessor,
    Predictions,
    PretrainedModel,
    TrainingData,
    init_member,
)
from clefkit.nn import HintOptions, Source, TextToText
from clefkit_plugins.bibliography import works


class Synthesizer(HintOptions, TextToText, PostProcessor):
    """Writes a caption from a draft, neighbours' captions and the names of predicted concepts.

    It is a `denoiser` with these hints in its input, where they share the `source_tokens` that the
    draft leaves. On a CPU, give it `model=google-t5/t5-small,lr=5e-4` and fewer `source_tokens`.

    In training, the concepts are cross-fitted like the drafts, and an image is never its own
    neighbour, though another figure of its article can be. Prefer a frozen backbone to `encoder`:
    one that was fine-tuned on the training images finds better neighbours for them than for others.
    """

    name = "synthesizer"

    image_size: Annotated[int, Field(ge=16, le=8_192)] | Literal["auto"] = "auto"
    """Scale images to a square of this many pixels a side; `auto` is the backbone's own size."""
    encoder: FinishedRun | None = None
    """@RUN: take that run's trained backbone, in place of backbone, its weights and image_size."""

    neighbours: int = 3
    source_tokens: int = 256

    @model_validator(mode="after")
    def _check_hints(self) -> Self:
        if self.hints is None and not self.neighbours:
            raise ValueError("neighbours=0 needs hints=@RUN; to read the draft alone, use denoiser")
        return self

    def idle_options(self) -> dict[str, str]:
        idle = super().idle_options()
        if not self.neighbours:
            idle |= dict.fromkeys(("image_size", "encoder"), "matters only with neighbours=N")
        elif self.encoder:
            why = f"has no effect with encoder={self.encoder}, which brings its own backbone"
            idle |= dict.fromkeys(("backbone", "backbone_weights", "image_size"), why)
        return idle

    def carried_options(self) -> dict[str, Any]:
        carried = super().carried_options()
        start = init_member(self, lambda plugin: isinstance(plugin, Synthesizer))
        if start and isinstance(earlier := start.plugin, Synthesizer):
            carried |= earlier.hint_options() | {"image_size": earlier.image_size}
            carried["encoder"] = earlier.encoder and str(earlier.encoder)
        return carried

    def retriever(self) -> BackboneOptions:
        own = {"image_size": self.image_size, "encoder": self.encoder}
        return super().retriever().model_copy(update=own)

    def models(self) -> list[PretrainedModel]:
        return super().models() + self.hint_models()

    def citations(self) -> list[Citation]:
        return super().citations() + works("samprovalaki2024aueb")

    def stores_captions(self) -> bool:
        return self.neighbours > 0

    def prepare(self, context: Context) -> None:
        self.prepare_hints(context)
        super().prepare(context)

    def fit(
        self, data: TrainingData, drafts: Predictions[str], folder: Path, context: Context
    ) -> None:
        unseen = self.drafts == "cross-fitted"
        if self.neighbours and self.encoder is not None and unseen:
            context.warn(
                f"encoder={self.encoder} is not cross-fitted. If it was fine-tuned on the training "
                "images, their neighbours are too good, and the model learns to overtrust them."
            )
        self.store_hints(data.train, folder, context)
        sources = self._sources(drafts.of([*data.train, *data.tune]), folder, context, unseen)
        self.train_on(data, sources, folder, context)

    def revise(self, drafts: Predictions[str], folder: Path, context: Context) -> Iterable[str]:
        return self.write_from(self._sources(drafts, folder, context), folder, context)

    def _sources(
        self, drafts: Predictions[str], folder: Path, context: Context, unseen: bool = False
    ) -> list[Source]:
        sources = []
        found = self.find_hints(drafts.images, folder, context, unseen=unseen)
        for draft, hints in zip(drafts.labels, found, strict=True):
            concepts = ["concepts: " + "; ".join(hints.concepts)] if self.hints else []
            similar = [f"similar: {caption}" for caption in hints.captions]
            sources.append(Source((f"draft: {draft}",), (*concepts, *similar)))
        return sources
