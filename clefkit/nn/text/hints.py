"""Hints for a model that reads text: similar images' captions, and a tagger's concepts.

This module loads no torch, except to find neighbours.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from PIL import Image
from pydantic import Field

from clefkit.api import (
    BackboneOptions,
    ClefkitError,
    Context,
    Example,
    FinishedRun,
    ImageFile,
    Plugin,
    PretrainedModel,
    Weights,
    concept_names,
)

_FILE = "hints.json"
_INSTRUCTION = "Write a short figure caption for this medical image."
_NEIGHBOUR_WORDS = 40


class Hints(NamedTuple):
    """One image's hints."""

    captions: list[str]
    """The captions of its neighbours, nearest first."""
    concepts: list[str]
    """The names of its predicted concepts."""


class HintOptions(Plugin):
    """Chooses, stores and finds each image's hints. Inherit it beside a plugin kind."""

    neighbours: int = Field(default=0, ge=0, le=1_000)
    """Give the model the captions of this many of the most similar training images."""
    backbone: str = "facebook/dinov2-small"
    """The image encoder that finds the `neighbours`: a timm or transformers model."""
    backbone_weights: Literal["auto"] | Weights = Field(default="auto", union_mode="left_to_right")
    """As `weights`, for the backbone; `auto` follows `weights`, unless that is a path."""
    hints: FinishedRun | None = None
    """@RUN: give the model the names of this tagger's concepts. Prediction needs that run too."""

    def idle_options(self) -> dict[str, str]:
        keys = () if self.neighbours else ("backbone", "backbone_weights")
        return super().idle_options() | dict.fromkeys(keys, "matters only with neighbours=N")

    def retriever(self) -> BackboneOptions:
        """Return the options of the backbone that finds the neighbours."""
        weights = self.backbone_weights
        if weights == "auto":
            followed = dict(self).get("weights")
            weights = followed if followed in ("optional", "none") else "required"
        return BackboneOptions(backbone=self.backbone, weights=weights)

    def hint_models(self) -> list[PretrainedModel]:
        """Return the backbone for `models`, if there are neighbours to find."""
        backbone = self.retriever().stated_backbone(weights_option="backbone_weights")
        return backbone if self.neighbours else []

    def hint_options(self) -> dict[str, Any]:
        """Return the options that choose the hints, for a later plugin's `carried_options`."""
        chosen = {"neighbours": self.neighbours, "backbone": self.backbone}
        tagger = self.hints and str(self.hints)  # The build opens it, as if it were stated.
        return chosen | {"backbone_weights": self.retriever().weights, "hints": tagger}

    def prepare_hints(self, context: Context) -> None:
        """In `prepare`, check the tagger and fetch the backbone."""
        self._concept_names(context)
        if self.neighbours:
            from clefkit.nn.backbones.encoders import fetch_encoder
            from clefkit.nn.weights import chosen_by

            with chosen_by("backbone_weights"):
                fetch_encoder(self.retriever(), context)

    def store_hints(self, examples: Sequence[Example], folder: Path, context: Context) -> None:
        """In `fit`, store the concepts' names, and index the captioned examples as neighbours."""
        names, captions = self._concept_names(context), []
        if self.neighbours:
            from clefkit.nn.neighbours import index_images

            captioned = [example for example in examples if example.caption.strip()]
            index_images(self.retriever(), "auto", captioned, folder, context)
            captions = [self.as_hint(example.caption) for example in captioned]
        (folder / _FILE).write_text(json.dumps({"captions": captions, "names": names}))

    def as_hint(self, caption: str) -> str:
        """Return a training caption as it is stored. The default keeps all of it."""
        return caption

    def find_hints(
        self, images: Sequence[ImageFile], folder: Path, context: Context, *, unseen: bool = False
    ) -> list[Hints]:
        """Return each image's hints. To train on them, pass `unseen`, which cross-fits concepts."""
        stored = json.loads((folder / _FILE).read_bytes())
        captions, names = stored["captions"], stored["names"]
        found = [Hints([], []) for _ in images]
        if self.neighbours:
            from clefkit.nn.neighbours import find_neighbours

            searched = find_neighbours("auto", images, self.neighbours, folder, context)
            for hints, nearest in zip(found, searched, strict=True):
                hints.captions.extend(captions[at] for at in nearest.positions)
        if self.hints is not None:
            predict = self.hints.predict_unseen if unseen else self.hints.predict
            for hints, cuis in zip(found, predict(images).labels, strict=True):
                hints.concepts.extend(names[cui] for cui in cuis if cui in names)
        return found

    def _concept_names(self, context: Context) -> dict[str, str]:
        return {} if self.hints is None else concept_names(self.hints, context, option="hints")


class PromptOptions(HintOptions):
    """Makes a vision-language model's inputs: the image, and a prompt that opens with the hints.

    Each neighbour's caption is cut to its first 40 words.
    """

    prompt: str = "auto"
    """The instruction; `auto` asks a chat model for a caption, and gives other models none."""
    max_side: int = Field(default=896, ge=32, le=8_192)
    """Scale an image's longer side down to this many px, before the model's own processing."""

    def as_hint(self, caption: str) -> str:
        return " ".join(caption.split()[:_NEIGHBOUR_WORDS])

    def prompts(
        self,
        images: Sequence[ImageFile],
        folder: Path,
        context: Context,
        *,
        is_chat: bool = True,
        unseen: bool = False,
    ) -> list[str]:
        """Return each image's prompt. `unseen` is as for `find_hints`."""
        instruction = self.prompt
        if instruction == "auto" and is_chat:
            instruction = _INSTRUCTION
        elif instruction == "auto":
            instruction = "Caption:" if self.neighbours or self.hints is not None else ""
        prompts = []
        for hints in self.find_hints(images, folder, context, unseen=unseen):
            lines = ["Captions of similar images:"] if self.neighbours else []
            lines += [f"- {caption}" for caption in hints.captions]
            if hints.concepts:
                lines.append(f"Likely concepts: {'; '.join(hints.concepts)}")
            prompts.append("\n".join([*lines, instruction]))
        return prompts

    def picture(self, image: ImageFile) -> Image.Image:
        """Open an image, and scale it down to `max_side`."""
        try:
            picture = image.open()
        except OSError as error:
            raise ClefkitError(f"{image.path} can no longer be read: {error}") from error
        picture.thumbnail((self.max_side, self.max_side))
        return picture
