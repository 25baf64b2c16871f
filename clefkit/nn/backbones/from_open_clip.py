"""Backbones from open_clip, such as BiomedCLIP's. The text tower is neither built nor kept."""

import json
from contextlib import suppress
from pathlib import Path

from huggingface_hub import hf_hub_download
from torch import nn

from clefkit.api import Context, UsageError, Weights
from clefkit.nn.backbones.backbone import Architecture, Loader
from clefkit.nn.backbones.open_clip_tower import build_tower, import_open_clip, whole_tower
from clefkit.nn.backbones.state_dicts import find_state_dict
from clefkit.nn.weights import fetching_description

_CONFIG = "open_clip_config.json"
_CHECKPOINTS = ("open_clip_model.safetensors", "open_clip_pytorch_model.bin")


def describe(
    name: str, weights: Weights, image_size: int | None, context: Context
) -> tuple[Architecture, Loader]:
    open_clip = import_open_clip()
    repository = name.removeprefix("open-clip:").removeprefix("hf-hub:")
    if not isinstance(weights, Path) and Path(repository).is_dir():
        raise UsageError(f"Give a local model as backbone=open-clip:NAME,weights={repository}.")
    # If `weights` is a single file, the config still comes from the hub.
    local = isinstance(weights, Path) and weights.is_dir()
    with fetching_description(str(weights) if local else repository):
        path = Path(weights, _CONFIG) if local else Path(hf_hub_download(repository, _CONFIG))
        config = json.loads(path.read_bytes())
        model, preprocess = config["model_cfg"], config.get("preprocess_cfg", {})
        arguments = {key: model[key] for key in ("embed_dim", "vision_cfg")}
        arguments["quick_gelu"] = model.get("quick_gelu", False)
        native = open_clip.CLIPVisionCfg(**model["vision_cfg"]).image_size
        architecture = Architecture(
            library="open_clip",
            name=repository,
            arguments=arguments,
            image_size=image_size or (native if isinstance(native, int) else max(native)),
            mean=list(preprocess.get("mean") or open_clip.OPENAI_DATASET_MEAN),
            std=list(preprocess.get("std") or open_clip.OPENAI_DATASET_STD),
        )

    def load() -> nn.Module:
        download = open_clip.pretrained.download_pretrained_from_hf
        checkpoint = _checkpoint(weights) if isinstance(weights, Path) else download(repository)
        visual = {}
        with suppress(Exception):  # `find_state_dict` explains what is wrong with a file.
            tensors = open_clip.factory.load_state_dict(checkpoint, weights_only=True)
            visual = {
                key.removeprefix("visual."): value
                for key, value in tensors.items()
                if key.startswith("visual.")
            }
        visual = visual or find_state_dict(Path(checkpoint), whole_tower(arguments).state_dict())
        return build_tower(arguments, architecture.image_size, visual)

    return architecture, load


def _checkpoint(path: Path) -> str:
    if not path.is_dir():
        return str(path)
    for name in _CHECKPOINTS:
        if (path / name).is_file():
            return str(path / name)
    raise FileNotFoundError(f"it has no {' or '.join(_CHECKPOINTS)}")
