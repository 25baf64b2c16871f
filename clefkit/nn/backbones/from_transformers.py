"""Backbones from transformers."""

from pathlib import Path
from typing import Any, cast

import torch
from torch import nn
from transformers import AutoConfig, AutoModel
from transformers.image_processing_base import ImageProcessingMixin

from clefkit.api import Context, UsageError, Weights
from clefkit.nn.backbones.backbone import Architecture, Loader
from clefkit.nn.backbones.state_dicts import find_state_dict, refuse_unused
from clefkit.nn.weights import fetching_description, from_pretrained, refuse_missing

_IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
_DEFAULT_SIZE = 224


def describe(
    name: str, weights: Weights, image_size: int | None, context: Context
) -> tuple[Architecture, Loader]:
    if not isinstance(weights, Path) and Path(name).is_dir():
        raise UsageError(f"Give a local model as backbone=OWNER/NAME,weights={name}.")
    # If `weights` is a single file, the config still comes from the hub.
    file = weights if isinstance(weights, Path) and weights.is_file() else None
    source = str(weights) if isinstance(weights, Path) and not file else name
    with fetching_description(source):
        config = AutoConfig.from_pretrained(source, trust_remote_code=False)
    config = getattr(config, "vision_config", config)
    processor = _preprocessing(source, context)
    architecture = Architecture(
        library="transformers",
        name=name,
        arguments={key: value for key, value in config.to_dict().items() if key[0] != "_"},
        image_size=image_size or _native_size(processor, config),
        mean=processor["image_mean"],
        std=processor["image_std"],
    )

    def load() -> nn.Module:
        if file:
            model, report = _load_file(architecture, file)
        else:
            model, report = from_pretrained(AutoModel, source, config=config, dtype=torch.float32)
        # The pooler is never used, and classification checkpoints have none.
        refuse_missing([key for key in report["missing_keys"] if "pooler" not in key])
        return cast(nn.Module, model)

    return architecture, load


def _load_file(architecture: Architecture, path: Path) -> tuple[Any, dict[str, Any]]:
    with torch.device("meta"):
        empty: Any = architecture.build()
    model, report = from_pretrained(
        type(empty),
        None,
        config=empty.config,
        state_dict=find_state_dict(path, empty.state_dict()),
        dtype=torch.float32,
        ignore_mismatched_sizes=True,  # Its own error points to a report that is hidden.
    )
    if report["mismatched_keys"]:
        name, found, wanted = min(report["mismatched_keys"])
        raise ValueError(f"{name} has the shape {list(found)}, and should have {list(wanted)}")
    refuse_unused(model, report["unexpected_keys"])
    return model, report


def _preprocessing(source: str, context: Context) -> dict[str, Any]:
    try:
        settings, _ = ImageProcessingMixin.get_image_processor_dict(source)
    except OSError:
        context.warn(f"{source} has no image preprocessor settings, so ImageNet's are used.")
        settings = {}
    return _IMAGENET | {key: value for key, value in settings.items() if value is not None}


def _native_size(processor: dict[str, Any], config: Any) -> int:
    size = processor.get("crop_size") or processor.get("size") or getattr(config, "image_size", 0)
    if isinstance(size, dict):
        size = size.get("height") or size.get("shortest_edge")
    return size if size and isinstance(size, int) else _DEFAULT_SIZE
