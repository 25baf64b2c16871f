"""A split's images, prompts and captions, as batches on which `vlm` is fine-tuned."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

import torch
from PIL.Image import Image
from torch import Tensor

from clefkit.api import ClefkitError, Context, Example
from clefkit.nn import Batches
from clefkit_plugins.captioners.vlm.options import VlmOptions
from clefkit_plugins.captioners.vlm.prompt_format import PromptFormat
from clefkit_plugins.captioners.vlm.prompts import build_prompts, open_images


class VlmDataset:
    """The captioned images of a split, each with its prompt and the reply to learn."""

    def __init__(
        self,
        options: VlmOptions,
        prompt_format: PromptFormat,
        examples: Sequence[Example],
        split: str,
        folder: Path,
        context: Context,
    ) -> None:
        self._options = options
        self._format = prompt_format
        self.images = [example for example in examples if example.caption.strip()]
        if not self.images:
            raise ClefkitError(f"No image of the {split} split has a caption to learn from.")
        if empty := len(examples) - len(self.images):
            context.note(f"Leaving out the {split} images that have no caption: {empty:,}.")
        encoded = [prompt_format.encode(example.caption) for example in self.images]
        if uncovered := sum(not covered for _, covered in encoded):
            context.warn(
                f"{uncovered:,} {split} captions have characters that the model's vocabulary "
                "lacks. The words that hold them are left out."
            )
        self.replies = [[*ids[: options.train_tokens], prompt_format.end] for ids, _ in encoded]
        self.mean_tokens = fmean(map(len, self.replies))
        self.prompts = build_prompts(
            options, self.images, folder, context, is_chat=prompt_format.is_chat, to_train=True
        )
        self._lengths = [
            len(prompt_format.encode(prompt)[0]) + len(reply)
            for prompt, reply in zip(self.prompts, self.replies, strict=True)
        ]

    def batches(self) -> Batches:
        return Batches(len(self.images), self._load, self._lengths)

    def prompt_batches(self) -> Batches:
        """Return batches to sample from: the inputs of `generate`, and the images' `positions`."""

        def load(positions: Sequence[int]) -> dict[str, Tensor]:
            longest = max(self._options.train_tokens, self._options.sample_tokens or 0) + 1
            inputs = self._format.generation_inputs(*self._pictures_and_prompts(positions), longest)
            return inputs | {"positions": torch.tensor(positions)}

        return Batches(len(self.images), load)

    def check_longest(self) -> None:
        """Fail before training if the longest example does not fit in the model."""
        self._load([self._lengths.index(max(self._lengths))])

    def _load(self, positions: Sequence[int]) -> dict[str, Tensor]:
        replies = [self.replies[at] for at in positions]
        return self._format.training_inputs(*self._pictures_and_prompts(positions), replies)

    def _pictures_and_prompts(self, positions: Sequence[int]) -> tuple[list[Image], list[str]]:
        pictures = open_images([self.images[at] for at in positions], self._options.max_side)
        return pictures, [self.prompts[at] for at in positions]
