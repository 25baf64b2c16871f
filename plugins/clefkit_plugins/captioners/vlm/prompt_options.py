"""The options of the prompt, which `vlm` and `served` share. This module loads no torch."""

from abc import abstractmethod

from pydantic import Field

from clefkit.api import BackboneOptions, FinishedRun, Plugin


class PromptOptions(Plugin):
    prompt: str = "auto"
    """The instruction; `auto` asks a chat model for a caption, and gives other models none."""
    neighbours: int = Field(default=0, ge=0)
    """Put the captions of this many similar training images in the prompt."""
    backbone: str = "facebook/dinov2-small"
    """The model whose features find the `neighbours`."""
    hints: FinishedRun | None = None
    """@RUN: put the names of the concepts that this run predicts in the prompt."""
    max_side: int = Field(default=896, ge=32)
    """Scale an image's longer side down to this many px, before the model's own processing."""

    def idle_options(self) -> dict[str, str]:
        keys = () if self.neighbours else ("backbone", "backbone_weights")
        return super().idle_options() | dict.fromkeys(keys, "matters only with neighbours=N")

    @abstractmethod
    def retriever(self) -> BackboneOptions:
        """Return the options of the backbone that finds the neighbours."""
