"""The `vlm` captioner. Torch is loaded only when it runs."""

from collections.abc import Iterable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from clefkit.api import (
    Context,
    ImageFile,
    PretrainedModel,
    TrainingData,
    UnavailableError,
    concept_names,
)
from clefkit_plugins.captioners.vlm.init_model import carried_by_init, init_member
from clefkit_plugins.captioners.vlm.options import VlmOptions


class Vlm(VlmOptions):
    """An image-to-text model such as SmolVLM, Qwen-VL, Gemma or BLIP: prompted, or fine-tuned."""

    name = "vlm"

    epochs: int = 3
    patience: int = 1
    batch_size: int = 8
    lr: float = 1e-4
    clip_norm: float | None = 1.0
    no_repeat_ngram: int = 4

    def carried_options(self) -> dict[str, Any]:
        return carried_by_init(self)

    def models(self) -> list[PretrainedModel]:
        started = init_member(self)
        own = PretrainedModel(
            name=started[0].model if started else self.model,
            weights=self.init or self.weights,
            auto_class="AutoModelForImageTextToText",
            trained=self.finetune == "whole",
            precision=self.precision,
            quantize=self.quantize,
            lora_rank=self.lora_rank if self.finetune == "lora" else 0,
        )
        backbone = self.retriever().stated_backbone(weights_option="backbone_weights", alone=True)
        return [own, *backbone] if self.neighbours else [own]

    def metrics(self) -> list[str]:
        return list(self.rewards())

    def prepare(self, context: Context) -> None:
        if self.hints is not None:
            concept_names(self.hints, context, option="hints")
        if self.concepts is not None:
            concept_names(self.concepts, context)
        _require_extras(self)
        from clefkit_plugins.captioners.vlm import training

        training.prepare(self, context)

    def fit(self, data: TrainingData, folder: Path, context: Context) -> None:
        from clefkit_plugins.captioners.vlm import training

        training.fit(self, data, folder, context)

    def caption(
        self, images: Sequence[ImageFile], folder: Path, context: Context
    ) -> Iterable[list[str]]:
        _require_extras(self)
        from clefkit_plugins.captioners.vlm import decoding

        return decoding.caption(self, images, folder, context)


def _require_extras(options: VlmOptions) -> None:
    if options.finetune == "lora" and find_spec("peft") is None:
        raise UnavailableError("finetune=lora needs peft, clefkit's extra `lora`: pip install peft")
    if options.quantize != "none" and find_spec("bitsandbytes") is None:
        raise UnavailableError(
            f"quantize={options.quantize} needs bitsandbytes, clefkit's extra `quantize`: "
            "pip install bitsandbytes"
        )
