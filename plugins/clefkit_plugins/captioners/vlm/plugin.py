"""The `vlm` captioner: its options, and the outline of its work. Torch loads only when it runs."""

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from clefkit.api import (
    IN_THE_FOLDER,
    Affects,
    Captioner,
    Citation,
    Context,
    FittedModel,
    GuidanceOptions,
    ImageFile,
    Plugin,
    PretrainedModel,
    RewardOptions,
    TrainingData,
    UnavailableError,
    UsageError,
    Weights,
    cite,
    concept_names,
    fetch_metrics,
    init_member,
    require_init,
    require_peft,
)
from clefkit.nn import PromptOptions
from clefkit_plugins.bibliography import works
from clefkit_plugins.captioners.vlm.adapter_config import AdapterConfig, is_adapter

# The parts of a fitted folder.
_MODEL, _ADAPTER, _SPELLING, _ORIGIN = "model", "adapter", "spelling", "origin.json"
_TRAINING = {*RewardOptions.model_fields, "recompute"} - {"precision", "init"}
_BatchSize = Annotated[int, Field(ge=1, le=1_000_000)]


class Vlm(PromptOptions, GuidanceOptions, RewardOptions, Captioner):
    """An image-to-text model such as SmolVLM, Qwen-VL, Gemma or BLIP: prompted, or fine-tuned.

    The model's own generation settings are ignored. A model with no chat template, such as BLIP or
    PaliGemma, continues its prompt, and takes hints only if it is fine-tuned. Thinking is turned
    off, and the caption is taken from a reply by `clefkit.api.read_reply`. The build stops if the
    first 20 images get none. A fitted model predicts with no network.

    An adapter given as `weights` is applied to `model`, which defaults to the model that the
    adapter names. `finetune=lora` trains it further, and `whole` merges it first; `init` does the
    same with a run's adapters. `finetune`, `lora_rank`, `quantize` and the prompt's options carry
    over from `init` unless stated.

    A frozen weight takes 4 bytes in fp32 and 2 in bf16 or fp16. A quantised one takes 1 in 8 bits
    (LLM.int8()), and a little over half a byte in 4 bits (NF4, as in QLoRA). A trained weight takes
    16 bytes: itself, its gradient and AdamW's two moments, all in fp32.
    """

    name = "vlm"

    model: str | Path = "HuggingFaceTB/SmolVLM-256M-Instruct"
    """A model for AutoModelForImageTextToText; under an adapter, a folder too."""
    weights: Weights = "required"
    """`required`, `optional` (else random), `none`, or the folder of a model or a LoRA adapter."""
    finetune: Literal["none", "lora", "whole"] = "none"
    """`none` only prompts; `lora` trains adapters; `whole` trains every weight."""
    quantize: Literal["none", "4bit", "8bit"] = "none"
    """Hold the frozen linear layers in this many bits, but not the image encoder or the LM head.
    The embeddings and the fused experts of a mixture of experts are not quantised either."""
    lora_rank: int = Field(default=16, ge=1, le=32_768)
    """The rank of each LoRA adapter. Its alpha is twice that, and its dropout is 0.05 outside the
    image encoder."""
    recompute: Annotated[bool, Affects.NOTHING] = False
    """Gradient checkpointing: recompute activations in the backward pass, to save memory."""
    tiles: bool = False
    """Let SmolVLM and Idefics also see enlarged tiles, at up to 17 times the cost."""
    verbatim: bool = False
    """Leave the chat template's thinking as it is, and take the whole reply as the caption."""
    predict_batch: Annotated[Literal["auto"] | _BatchSize, Affects.NOTHING] = "auto"
    """The most images in a batch in prediction; `auto` starts at 8, and grows to fill a GPU.
    Rounding varies with the batch, so state a number to get the same batches on every GPU."""

    epochs: int = 3
    patience: int = 1
    batch_size: int = 8
    lr: float = 1e-4
    backbone_lr: float | None = None
    """The image encoder's own peak learning rate. Under `lora`, it gets adapters only with this."""
    clip_norm: float | None = 1.0
    no_repeat_ngram: int = 4

    @field_validator("model")
    @classmethod
    def _folder_as_path(cls, model: str | Path) -> str | Path:
        """A path counts by its content in the keys of steps."""
        folder = os.path.expanduser(model)  # noqa: PTH111  (pathlib raises for some names.)
        return Path(folder).absolute() if os.path.isdir(folder) else str(model)  # noqa: PTH112

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.quantize != "none" and self.finetune == "whole":
            raise ValueError("finetune=whole cannot train quantised weights: use finetune=lora")
        # Left unstated, `finetune` carries over from that run.
        if self.init and self.finetune == "none" and "finetune" in self.model_fields_set:
            raise ValueError("init matters only with finetune=lora or whole")
        return self

    def idle_options(self) -> dict[str, str]:
        idle = super().idle_options()
        if self.finetune != "lora":
            idle["lora_rank"] = "matters only with finetune=lora"
        if self.finetune == "none":
            idle |= dict.fromkeys(sorted(_TRAINING), "matters only with finetune=lora or whole")
        if isinstance(self.weights, Path) and not is_adapter(self.weights):
            idle["model"] = IN_THE_FOLDER
        if self.init:
            idle["model"] = why = f"has no effect with init={self.init}, which brings its own model"
            if not (self.neighbours and self.backbone_weights == "auto"):
                idle["weights"] = why
        return idle

    def carried_options(self) -> dict[str, Any]:
        if (start := init_member(self, _is_vlm)) is None:
            if not (source := self._given_adapter()):
                return {}
            config = AdapterConfig.read(source)
            return {"lora_rank": config.rank, "model": config.hub_base or self.model}
        earlier = _as_fitted(start)
        keys = ["finetune", "prompt", "max_side", "tiles"]
        keys += [] if self.finetune == "whole" else ["quantize"]
        carried = {key: getattr(earlier, key) for key in keys}
        return carried | earlier._origin() | earlier.hint_options()

    def models(self) -> list[PretrainedModel]:
        own = PretrainedModel(
            name=str(self.carried_options().get("model", self.model) if self.init else self.model),
            weights=self.init or self.weights,
            auto_class="AutoModelForImageTextToText",
        )
        if self._given_adapter():
            is_local = isinstance(self.model, Path)
            weights: Weights = self.model if isinstance(self.model, Path) else "required"
            own = replace(own, weights=weights, weights_option="model" if is_local else "base")
        return [own, *self.hint_models()]

    def citations(self) -> list[Citation]:
        quantized = {"4bit": ["dettmers2023qlora"], "8bit": ["dettmers2022int8"]}
        lora = cite("hu2022lora") if self.finetune == "lora" or self._given_adapter() else []
        return super().citations() + lora + works(*quantized.get(self.quantize, ()))

    def metrics(self) -> list[str]:
        return self.training_metrics()

    def stores_captions(self) -> bool:
        return True  # So that any tagger can guide it later.

    def prepare(self, context: Context) -> None:
        if self.concepts is not None:
            concept_names(self.concepts, context)
        self._require_extras()
        self.prepare_hints(context)
        fetch_metrics(self.metrics(), context)
        from clefkit_plugins.captioners.vlm import loading

        base, _ = self._base_and_adapter(require_init(self, _is_vlm, context), context)
        processor = loading.load_processor(base, tiles=self.tiles)
        has_hints = self.neighbours or self.hints is not None
        if has_hints and self.finetune == "none" and processor.chat_template is None:
            raise UsageError(
                "This is not a chat model, so it would continue the hints in its prompt rather "
                "than use them. Add finetune=lora or whole, or leave out neighbours and hints."
            )

    def fit(self, data: TrainingData, folder: Path, context: Context) -> None:
        from clefkit.nn import CaptionTokenizer, link_folder, store_captions
        from clefkit_plugins.captioners.vlm import loading, training

        self.store_hints(data.train, folder, context)
        if start := require_init(self, _is_vlm, context):
            (folder / _ORIGIN).write_text(json.dumps(_as_fitted(start)._origin(), default=str))
        base, adapter = self._base_and_adapter(start, context)
        processor = loading.load_processor(base, tiles=self.tiles)
        captioned = [example for example in data.train if example.caption.strip()]
        captions = [example.caption for example in captioned]
        store_captions(captioned, captions, folder)
        tokenizer = CaptionTokenizer.wrap(processor.tokenizer).adapted_to(captions)
        (folder / _SPELLING).mkdir()
        tokenizer.save(folder / _SPELLING)

        is_whole = self.finetune == "whole"
        if not is_whole and training.is_main_process():
            link_folder(base, folder / _MODEL)
            if adapter and self.finetune == "none":
                link_folder(adapter, folder / _ADAPTER)
        generator = training.load_checked(self, base, processor, context)
        if self.finetune != "none":
            trainer = training.VlmTrainer(self, generator, tokenizer, data, folder, context)
            trainer.finetune(adapter)
            trainer.save(folder / (_MODEL if is_whole else _ADAPTER))

    def caption(
        self, images: Sequence[ImageFile], folder: Path, context: Context
    ) -> Iterator[list[str]]:
        self._require_extras()
        from clefkit.nn import CaptionTokenizer, ConceptGuide, choose_precision, sample_seeds
        from clefkit_plugins.captioners.vlm import decoding, loading, reading

        dtype = choose_precision("model", folder / _MODEL, context)
        processor = context.load_once(
            "processor", lambda: loading.load_processor(folder / _MODEL, tiles=self.tiles)
        )
        tokenizer = context.load_once("spelling", lambda: CaptionTokenizer.load(folder / _SPELLING))
        # The prompts come first, as a backbone or a tagger may need the device to find their hints.
        inputs = decoding.PromptedImages(self, images, processor, folder, context)

        def load() -> decoding.VlmGenerator:
            model = loading.load_model(folder / _MODEL, dtype, self.quantize)
            if self.finetune == "lora" or (folder / _ADAPTER).is_dir():
                require_peft("An adapter")
                model = loading.apply_adapters(model, folder / _ADAPTER)
            return decoding.VlmGenerator(
                model, processor, self.predict_batch, verbatim=self.verbatim
            )

        generator, guide = context.load_once("vlm", load), None
        if self.concepts is not None:
            lexicon, tagger, weight = generator.lexicon(), self.concepts, self.concept_weight
            guide = ConceptGuide(images, lexicon, folder, tagger, weight, self.revision, context)
        seeds = [sample_seeds(image, self.seed, self.candidates) for image in images]
        found = generator.in_batches(inputs, self, seeds, guide)
        reader = reading.ReplyReader(generator, tokenizer, context)
        yield from reader.candidates(found, self.candidates)

    def _given_adapter(self) -> Path | None:
        """Return `weights`, if it is an adapter's folder that is used."""
        return Path(self.weights) if is_adapter(self.weights) and not self.init else None

    def _base_and_adapter(
        self, start: FittedModel | None, context: Context
    ) -> tuple[Path, Path | None]:
        """Return the folders to start from: the model, and its adapters if it has any."""
        from clefkit_plugins.captioners.vlm import loading

        source = start.folder / _ADAPTER if start else self._given_adapter()
        if source and source.is_dir():
            require_peft("An adapter")
            rank, is_stated = AdapterConfig.read(source).rank, "lora_rank" in self.model_fields_set
            if self.finetune == "lora" and is_stated and self.lora_rank != rank:
                option = f"init={self.init}" if start else f"weights={source}"
                raise UsageError(
                    f"lora_rank={self.lora_rank} cannot be used with {option}, whose model has "
                    f"lora_rank={rank}."
                )
        if start:
            return start.folder / _MODEL, source if source and source.is_dir() else None
        if source:
            adapter = loading.fetch_adapter(source, self.model, context)
            return loading.fetch_base(self.model, context), adapter
        return loading.fetch(str(self.model), self.weights, context), None

    def _origin(self) -> dict[str, Any]:
        """Return the options that a model keeps through any number of `init`s."""
        rank = {"lora_rank": self.lora_rank} if self.finetune == "lora" else {}
        return {"model": self.model, "weights": self.weights, **rank}

    def _require_extras(self) -> None:
        if self.finetune == "lora":
            require_peft()
        if self.quantize != "none" and find_spec("bitsandbytes") is None:
            raise UnavailableError(
                f"quantize={self.quantize} needs bitsandbytes, clefkit's extra `quantize`: "
                "pip install bitsandbytes"
            )


def _is_vlm(plugin: Plugin) -> bool:
    return isinstance(plugin, Vlm)


def _as_fitted(fitted: FittedModel) -> Vlm:
    """Return a fitted model's options, with those that it took from its own `init`."""
    assert isinstance(fitted.plugin, Vlm)
    file = fitted.folder / _ORIGIN
    origin = json.loads(file.read_bytes()) if file.exists() else {}
    if origin.get("weights") not in (None, "required", "optional", "none"):
        origin["weights"] = Path(origin["weights"])
    return fitted.plugin.model_copy(update=origin)
