"""What a vision-language model is shown: the image, an instruction, and hints about the image."""

import json
from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from clefkit.api import ClefkitError, Context, Example, ImageFile
from clefkit_plugins.captioners.vlm.plugin import Vlm
from clefkit_plugins.retrieval.neighbours import find_neighbours, store_images
from clefkit_plugins.text.concept_names import concept_names

_INSTRUCTION = "Write a short figure caption for this medical image."
_HINTS = "hints.json"
_WORDS_OF_A_NEIGHBOUR = 40


def store_hints(options: Vlm, examples: Sequence[Example], folder: Path, context: Context) -> None:
    names = concept_names(options.concepts, context) if options.concepts is not None else {}
    captions = []
    if options.neighbours:
        store_images(options.retriever(), "mean", examples, folder, context)
        captions = [" ".join(one.caption.split()[:_WORDS_OF_A_NEIGHBOUR]) for one in examples]
    (folder / _HINTS).write_text(json.dumps({"captions": captions, "names": names}))


def write_prompts(
    options: Vlm,
    images: Sequence[ImageFile],
    folder: Path,
    context: Context,
    *,
    chats: bool,
    to_train: bool = False,
) -> list[str]:
    """Return each image's prompt. A training image's hints are no better than a new one's."""
    stored = json.loads((folder / _HINTS).read_bytes())
    hints: list[list[str]] = [[] for _ in images]
    if options.neighbours:
        found = find_neighbours("mean", images, options.neighbours, folder, context)
        for lines, near in zip(hints, found, strict=True):
            lines.append("Captions of similar images:")
            lines += [f"- {stored['captions'][at]}" for at in near.positions]
    if (run := options.concepts) is not None:
        predicted = run.predict_unseen(images) if to_train else run.predict(images)
        for lines, cuis in zip(hints, predicted.labels, strict=True):
            if names := [stored["names"][cui] for cui in cuis if cui in stored["names"]]:
                lines.append(f"Likely concepts: {'; '.join(names)}")
    instruction = options.prompt
    if instruction == "auto":
        hinted = options.neighbours or run is not None
        instruction = _INSTRUCTION if chats else "Caption:" if hinted else ""
    return ["\n".join([*lines, instruction]) for lines in hints]


def open_images(images: Sequence[ImageFile], max_side: int) -> list[Image.Image]:
    opened = []
    for image in images:
        try:
            opened.append(image.open())
        except OSError as error:
            raise ClefkitError(f"{image.path} can no longer be read: {error}") from error
        opened[-1].thumbnail((max_side, max_side))
    return opened
