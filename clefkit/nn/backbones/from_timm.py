"""Backbones from timm."""

from pathlib import Path
from typing import Any

import timm
import torch
from torch import nn

from clefkit.api import Context, UsageError, Weights
from clefkit.errors import did_you_mean
from clefkit.nn.backbones.backbone import Architecture, Loader
from clefkit.nn.weights import fetching_description, refuse_missing


def describe(
    name: str, weights: Weights, image_size: int | None, context: Context
) -> tuple[Architecture, Loader]:
    model_name, settings, arguments = _settings(name)
    size = image_size or settings["input_size"][-1]
    arguments["num_classes"] = 0
    if settings.get("fixed_input_size"):
        arguments["img_size"] = size
    architecture = Architecture(
        library="timm",
        name=model_name,
        arguments=arguments,
        image_size=size,
        mean=list(settings["mean"]),
        std=list(settings["std"]),
    )

    def load() -> nn.Module:
        if isinstance(weights, Path):
            return _load_file(architecture, weights)
        return timm.create_model(name, pretrained=True, **arguments)

    return architecture, load


def _settings(name: str) -> tuple[str, dict[str, Any], dict[str, Any]]:
    if name.startswith("hf-hub:"):
        with fetching_description(name):
            settings, model_name, arguments = timm.models.load_model_config_from_hf(name[7:])
        return model_name, {**timm.models.PretrainedCfg().to_dict(), **settings}, arguments
    if not timm.is_model(name):
        hint = did_you_mean(name, timm.list_models())
        if not hint.startswith("Did"):
            hint = "A transformers model is written OWNER/NAME."
        raise UsageError(f"timm has no model called '{name}'. {hint}")
    try:
        found = timm.models.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    except RuntimeError as error:
        tagged = timm.list_pretrained(name.partition(".")[0] + ".*")
        raise UsageError(f"timm has no weights '{name}'. {did_you_mean(name, tagged)}") from error
    return name, found.to_dict(), {}


def _load_file(architecture: Architecture, path: Path) -> nn.Module:
    if path.is_dir():
        path /= "model.safetensors"
    torch.manual_seed(0)
    initial = architecture.build().state_dict()
    torch.manual_seed(0)
    model = timm.create_model(
        architecture.name,
        pretrained=True,
        pretrained_cfg_overlay={"file": str(path)},
        **architecture.arguments,
    )
    # timm silently skips tensors that the file lacks, so those keep their seeded random values.
    loaded = dict(model.named_parameters())
    unchanged = [key for key, value in loaded.items() if torch.equal(value, initial[key])]
    refuse_missing([key for key in unchanged if loaded[key].unique().numel() > 1])
    return model
