"""Rewrites a draft, given the captions of similar images and a tagger's concepts as hints."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from clefkit.api import (
    BackboneOptions,
    Concepts,
    Context,
    FinishedRun,
    PostProcessor,
    Predictions,
    PretrainedModel,
    TrainingData,
    Weights,
    concept_names,
)
from clefkit_plugins.seq2seq.options import Source
from clefkit_plugins.seq2seq.plugin import Seq2SeqPlugin

_HINTS = "hints.json"


class Synthesizer(Seq2SeqPlugin, PostProcessor):
    """Writes a caption from a draft, neighbours' captions and the names of predicted concepts."""

    name = "synthesizer"
    tasks = ("captions",)

    hints: FinishedRun | None = None
    """@RUN: read the names of this tagger's predicted concepts. Prediction needs that run too."""
    neighbours: int = Field(default=3, ge=0)
    """Read the captions of this many of the most similar training images."""
    backbone: str = "facebook/dinov2-small"
    """The image encoder that finds the neighbours: a timm or transformers model."""
    backbone_weights: Literal["auto"] | Weights = Field(default="auto", union_mode="left_to_right")
    """As `weights`, for the backbone; `auto` follows `weights`, unless that is a path."""
    image_size: Annotated[int, Field(ge=16)] | Literal["auto"] = "auto"
    """Scale images to a square of this many pixels a side; `auto` is the backbone's own size."""
    encoder: FinishedRun | None = None
    """@RUN: take that run's trained backbone, in place of the three options above."""

    source_tokens: int = 256

    @model_validator(mode="after")
    def _check_hints(self) -> Self:
        if self.hints is None and not self.neighbours:
            raise ValueError("neighbours=0 needs hints=@RUN; to read the draft alone, use denoiser")
        return self

    def idle_options(self) -> dict[str, str]:
        idle, keys = super().idle_options(), ("backbone", "backbone_weights", "image_size")
        if not self.neighbours:
            return idle | dict.fromkeys((*keys, "encoder"), "matters only with neighbours=N")
        why = f"has no effect with encoder={self.encoder}, which brings its own backbone"
        return idle | dict.fromkeys(keys if self.encoder else (), why)

    def models(self) -> list[PretrainedModel]:
        backbone = self._backbone.stated_backbone(weights_option="backbone_weights", alone=True)
        return super().models() + (backbone if self.neighbours else [])

    def prepare(self, context: Context) -> None:
        from clefkit.nn import fetch_encoder

        if self.hints is not None:
            concept_names(self.hints, context, option="hints")
        if self.neighbours:
            fetch_encoder(self._backbone, context)
        super().prepare(context)

    def fit(
        self, data: TrainingData, drafts: Predictions[str], folder: Path, context: Context
    ) -> None:
        from clefkit_plugins.retrieval.neighbours import index_images

        drafts = drafts.of([*data.train, *data.tune])
        names: dict[str, str] = {}
        tags: Sequence[Concepts] = ()
        if (tagger := self.hints) is not None:
            predict = tagger.predict if self.drafts == "in-sample" else tagger.predict_unseen
            names, tags = (
                concept_names(tagger, context, option="hints"),
                predict(drafts.images).labels,
            )
        indexed = [one for one in data.train if one.caption.strip()] if self.neighbours else []
        if self.neighbours and self.encoder is not None and self.drafts == "cross-fitted":
            context.warn(
                f"encoder={self.encoder} is not cross-fitted. If it was fine-tuned on the training "
                "images, their neighbours are too good, and the model learns to overtrust them."
            )
        if self.neighbours:
            index_images(self._backbone, "mean", indexed, folder, context)
        hints = {"names": names, "captions": [example.caption for example in indexed]}
        (folder / _HINTS).write_text(json.dumps(hints))
        self._train(data, self._sources(drafts, tags, folder, context), folder, context)

    def revise(self, drafts: Predictions[str], folder: Path, context: Context) -> Iterable[str]:
        tags = self.hints.predict(drafts.images).labels if self.hints else ()
        return self._generate(self._sources(drafts, tags, folder, context), folder, context)

    @property
    def _backbone(self) -> BackboneOptions:
        auto = "required" if isinstance(self.weights, Path) else self.weights
        return BackboneOptions(
            backbone=self.backbone,
            weights=auto if self.backbone_weights == "auto" else self.backbone_weights,
            image_size=self.image_size,
            encoder=self.encoder,
        )

    def _sources(
        self, drafts: Predictions[str], tags: Sequence[Concepts], folder: Path, context: Context
    ) -> list[Source]:
        from clefkit_plugins.retrieval.neighbours import find_neighbours

        stored = json.loads((folder / _HINTS).read_bytes())
        names, captions = stored["names"], stored["captions"]
        hints: list[list[str]] = [[] for _ in drafts.labels]
        for row, cuis in enumerate(tags):
            hints[row].append("concepts: " + "; ".join(names[cui] for cui in cuis if cui in names))
        if self.neighbours:
            found = find_neighbours("mean", drafts.images, self.neighbours, folder, context)
            for image_hints, nearest in zip(hints, found, strict=True):
                image_hints += [f"similar: {captions[at]}" for at in nearest.positions]
        rows = zip(drafts.labels, hints, strict=True)
        return [Source((f"draft: {draft}",), tuple(image_hints)) for draft, image_hints in rows]
