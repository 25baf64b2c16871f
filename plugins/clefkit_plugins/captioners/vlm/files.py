"""A vision-language model's files: fetched once, and linked into each fitted folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor, GenerationConfig
from transformers.models.auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

from clefkit.api import ClefkitError, Context, UsageError, Weights, brief_cause
from clefkit.nn import (
    best_device,
    fetching_description,
    from_pretrained,
    pretrained_or_none,
    quiet_transformers,
    refuse_missing,
)
from clefkit_plugins.captioners.vlm.quantization import (
    break_reference_cycles,
    forbid_cpu_repacking,
    quantization_config,
)

MODEL, ADAPTER, SPELLING = "model", "adapter", "spelling"
"""The subfolders of a fitted folder."""

_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id")


def download(name: str, weights: Weights, folder: Path, context: Context) -> None:
    """Write a model and its processor into a folder, in the checkpoint's own dtype.

    In that dtype the weights stay mapped from their files, and take no memory of the host or GPU.
    """
    source = str(weights) if isinstance(weights, Path) else name
    with quiet_transformers(), torch.random.fork_rng(devices=[]):
        with fetching_description(source):
            config = AutoConfig.from_pretrained(source, trust_remote_code=False)
        if type(config) not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            raise UsageError(
                f"'{source}' is a {config.model_type} model, not an image-to-text one."
            )
        with fetching_description(source):
            processor = _read_processor(source)
        torch.manual_seed(0)
        model = pretrained_or_none(name, weights, lambda: _read_model(source, "auto"), context)
        model = model or AutoModelForImageTextToText.from_config(config)
        # Keep only the token IDs: the checkpoint's beams, sampling and cache type must not apply.
        tokens = {key: getattr(model.generation_config, key) for key in _TOKEN_IDS}
        model.generation_config = GenerationConfig(**tokens)
        save(model, processor, folder)


def save(model: Any, processor: Any, folder: Path) -> None:
    with quiet_transformers():
        model.save_pretrained(folder)
        processor.save_pretrained(folder)


def load_processor(folder: Path, *, tiles: bool = False) -> Any:
    with reading(folder):
        processor = _read_processor(str(folder))
    if hasattr(processor.image_processor, "do_image_splitting"):
        processor.image_processor.do_image_splitting = tiles
    elif tiles:
        raise UsageError("tiles=true is for SmolVLM and Idefics, and this model has no such tiles.")
    return processor


def load_model(folder: Path, dtype: torch.dtype, quantize: str = "none") -> Any:
    """Load onto the device. Each tensor is converted on its way, so the host holds no copy."""
    if (device := best_device()).type == "cuda":
        # By number: transformers loads in threads, and a new thread's current card is card 0.
        device = torch.device("cuda", torch.cuda.current_device())
    with reading(folder):
        options: dict[str, Any] = {"device_map": {"": device}, "use_safetensors": True}
        if quantize != "none":
            options["quantization_config"] = quantization_config(folder, quantize, dtype)
        model = _read_model(str(folder), dtype, **options)
    forbid_cpu_repacking(model)
    break_reference_cycles(model)
    return model


@contextmanager
def reading(folder: Path) -> Iterator[None]:
    try:
        with quiet_transformers():
            yield
    except torch.OutOfMemoryError as error:
        raise ClefkitError(
            "The model's weights do not fit in the GPU's memory. Use quantize=4bit, which goes "
            "with finetune=none or lora, or choose a smaller model."
        ) from error
    except Exception as error:  # Four libraries read these files, each with its own errors.
        raise ClefkitError(f"The model in {folder} cannot be read: {brief_cause(error)}") from error


def _read_processor(source: str) -> Any:
    processor = AutoProcessor.from_pretrained(source, trust_remote_code=False)
    if not hasattr(processor, "image_processor") or not hasattr(processor, "tokenizer"):
        raise FileNotFoundError("it has no processor for both images and text")
    # Without the files, transformers silently builds an almost empty tokenizer.
    if len(processor.tokenizer) - len(processor.tokenizer.get_added_vocab()) < 2:
        raise FileNotFoundError("it has no tokenizer files")
    return processor


def _read_model(source: str, dtype: torch.dtype | str, **options: Any) -> Any:
    model, report = from_pretrained(AutoModelForImageTextToText, source, dtype=dtype, **options)
    refuse_missing(report["missing_keys"])
    return model
