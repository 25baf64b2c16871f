"""Builds a stated model on torch's meta device, where its weights have shapes but no values."""

import json
from pathlib import Path

import torch
from torch import nn

from clefkit.api import FinishedRun, PretrainedModel, UnavailableError
from clefkit.doctor.configs import HubConfigs
from clefkit.nn import kept_encoder, quiet_transformers
from clefkit.nn.backbones.backbone import Architecture
from clefkit.nn.backbones.open_clip_tower import build_tower


def meta_model(loaded: PretrainedModel, configs: HubConfigs) -> nn.Module:
    """Read at most the model's config. A backbone's name is as for `fetch_backbone`."""
    name, weights = (loaded.name or "").removeprefix("timm/"), loaded.weights
    if isinstance(weights, FinishedRun):
        return _from_run(loaded, weights)
    local = weights if isinstance(weights, Path) and weights.is_dir() else None
    repository = name.removeprefix("open-clip:").removeprefix("hf-hub:")
    if name.startswith("open-clip:"):
        file = "open_clip_config.json"
        return _from_open_clip((local or configs.folder_with(repository, file)) / file)
    if name.startswith("hf-hub:"):
        return _from_timm(f"local-dir:{configs.folder_with(repository)}")
    if loaded.auto_class is None and "/" not in name:
        return _from_timm(name)
    return _from_transformers(loaded, local or configs.folder_with(name))


def _from_run(loaded: PretrainedModel, run: FinishedRun) -> nn.Module:
    """Of several frozen backbones, which run one at a time, return the largest."""
    kept = (list(kept_encoder(member.folder).rglob("backbone.json")) for member in run.members)
    files = next(filter(None, kept), None)
    if loaded.auto_class or files is None:
        raise UnavailableError("only a backbone can be counted in a finished run")
    stored = [json.loads(file.read_bytes())["architecture"] for file in files]
    with torch.device("meta"):
        models = [Architecture(**one).build() for one in stored]
    return max(models, key=lambda model: sum(weight.numel() for weight in model.parameters()))


def _from_timm(name: str) -> nn.Module:
    import timm

    with torch.device("meta"):
        return timm.create_model(name, pretrained=False, num_classes=0)


def _from_open_clip(file: Path) -> nn.Module:
    config = json.loads(file.read_bytes())["model_cfg"]
    arguments = {key: config[key] for key in ("embed_dim", "vision_cfg")}
    size = config["vision_cfg"].get("image_size", 224)
    with torch.device("meta"):
        return build_tower(arguments, size if isinstance(size, int) else max(size))


def _from_transformers(loaded: PretrainedModel, folder: Path) -> nn.Module:
    import transformers

    with quiet_transformers():
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        if loaded.auto_class is None:
            config = getattr(config, "vision_config", config)
        config.update(dict(loaded.overrides))
        auto_class = getattr(transformers, loaded.auto_class or "AutoModel")
        with torch.device("meta"):
            model: nn.Module = auto_class.from_config(config, trust_remote_code=False)
    return model
