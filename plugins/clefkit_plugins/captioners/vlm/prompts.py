"""A vision-language model's inputs: the image, and a prompt of hints and an instruction."""

import json
from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from clefkit.api import ClefkitError, Context, Example, ImageFile, concept_names
from clefkit_plugins.captioners.vlm.prompt_options import PromptOptions

_INSTRUCTION = "Write a short figure caption for this medical image."
_HINTS = "hints.json"
_NEIGHBOUR_WORDS = 40


def store_hints(
    options: PromptOptions, examples: Sequence[Example], folder: Path, context: Context
) -> None:
    names = concept_names(options.hints, context, option="hints") if options.hints else {}
    captions = []
    if options.neighbours:
        from clefkit_plugins.retrieval.neighbours import index_images  # It loads torch.

        index_images(options.retriever(), "mean", examples, folder, context)
        captions = [" ".join(one.caption.split()[:_NEIGHBOUR_WORDS]) for one in examples]
    (folder / _HINTS).write_text(json.dumps({"captions": captions, "names": names}))


def build_prompts(
    options: PromptOptions,
    images: Sequence[ImageFile],
    folder: Path,
    context: Context,
    *,
    is_chat: bool,
    to_train: bool = False,
) -> list[str]:
    """Return each image's prompt. With `to_train`, concepts are cross-fitted, so none leak."""
    stored = json.loads((folder / _HINTS).read_bytes())
    hints: list[list[str]] = [[] for _ in images]
    if options.neighbours:
        from clefkit_plugins.retrieval.neighbours import find_neighbours

        found = find_neighbours("mean", images, options.neighbours, folder, context)
        for lines, near in zip(hints, found, strict=True):
            lines.append("Captions of similar images:")
            lines += [f"- {stored['captions'][at]}" for at in near.positions]
    if (run := options.hints) is not None:
        predicted = run.predict_unseen(images) if to_train else run.predict(images)
        for lines, cuis in zip(hints, predicted.labels, strict=True):
            if names := [stored["names"][cui] for cui in cuis if cui in stored["names"]]:
                lines.append(f"Likely concepts: {'; '.join(names)}")
    instruction = options.prompt
    if instruction == "auto" and is_chat:
        instruction = _INSTRUCTION
    elif instruction == "auto":
        instruction = "Caption:" if options.neighbours or run is not None else ""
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
