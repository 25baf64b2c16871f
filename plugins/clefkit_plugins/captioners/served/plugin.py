"""The `served` captioner. The openai client is loaded only when it runs."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from clefkit.api import (
    Context,
    ImageFile,
    PretrainedModel,
    TrainingData,
    UnavailableError,
    concept_names,
)
from clefkit_plugins.captioners.served.options import ServedOptions


class Served(ServedOptions):
    """A model behind an OpenAI-compatible server, such as vLLM, Ollama or a hosted one."""

    name = "served"

    def models(self) -> list[PretrainedModel]:
        backbone = self.retriever().stated_backbone(weights_option="backbone_weights")
        return backbone if self.neighbours else []

    def requests_per_image(self) -> int:
        return self.candidates

    def prepare(self, context: Context) -> None:
        _require_client()
        if self.hints is not None:
            concept_names(self.hints, context, option="hints")
        if self.neighbours:
            from clefkit.nn import fetch_encoder

            fetch_encoder(self.retriever(), context)

    def fit(self, data: TrainingData, folder: Path, context: Context) -> None:
        from clefkit_plugins.captioners.vlm.prompts import store_hints

        store_hints(self, [one for one in data.train if one.caption.strip()], folder, context)

    def has_replies(self, images: Sequence[ImageFile], folder: Path, context: Context) -> bool:
        _require_client()
        from clefkit_plugins.captioners.served import captioning

        return captioning.has_replies(self, images, folder, context)

    def caption(
        self, images: Sequence[ImageFile], folder: Path, context: Context
    ) -> list[list[str]]:
        _require_client()
        from clefkit_plugins.captioners.served import captioning

        return captioning.caption(self, images, folder, context)


def _require_client() -> None:
    if find_spec("openai") is None:
        raise UnavailableError("served needs openai, clefkit's extra `served`: pip install openai")
