"""Reads a backbone's architecture and pretrained weights from timm, transformers or open_clip.

Each library takes seconds to import, so only the one that a backbone needs is imported.
"""

import json
import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import torch
from PIL.Image import Resampling
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from clefkit.api import Context, UnavailableError, UsageError, Weights
from clefkit.errors import did_you_mean
from clefkit.nn.backbones.backbone import Architecture, class_with_projection
from clefkit.nn.backbones.medimageinsight import find_medimageinsight, is_medimageinsight
from clefkit.nn.backbones.open_clip_tower import build_tower, import_open_clip, whole_tower
from clefkit.nn.backbones.state_dicts import find_state_dict, refuse_unused
from clefkit.nn.weights import (
    fetching_description,
    from_pretrained,
    quiet_transformers,
    refuse_missing,
)

Loader = Callable[[], nn.Module]
"""Returns an architecture's model with its pretrained weights."""

_IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
_DEFAULT_SIZE = 224
_OPEN_CLIP_CONFIG = "open_clip_config.json"
_OPEN_CLIP_CHECKPOINTS = ("open_clip_model.safetensors", "open_clip_pytorch_model.bin")


def describe_backbone(
    name: str, weights: Weights, image_size: int | None, context: Context
) -> tuple[Architecture, Loader]:
    """Return a backbone's architecture, and a function that loads its weights.

    `name` is a timm model, `hf-hub:OWNER/NAME` in timm's format, a transformers `OWNER/NAME`, or
    `open-clip:OWNER/NAME`. With no `image_size`, the backbone's own is used.
    """
    if is_medimageinsight(name, weights):
        return _describe_medimageinsight(weights, image_size)
    if name.startswith("open-clip:"):
        return _describe_open_clip(name, weights, image_size)
    is_timm = "/" not in name or name.startswith("hf-hub:")
    describe = _describe_timm if is_timm else _describe_transformers
    try:
        return describe(name, weights, image_size, context)
    except UnavailableError as error:
        if "clip" not in name.lower():
            raise
        hint = f"If it is in open_clip's format, write open-clip:{name.removeprefix('hf-hub:')}."
        raise UnavailableError(f"{error} {hint}") from error


def hub_repository(name: str, weights: Weights) -> str | None:
    """Return the hub's repository from which the weights or the config come, if any."""
    repository = name.removeprefix("open-clip:").removeprefix("hf-hub:")
    if "/" in repository:
        # A local folder holds the config too. Only timm still reads the config from the hub.
        is_local = isinstance(weights, Path) and weights.is_dir() and not name.startswith("hf-hub:")
        return None if is_local else repository
    if name != repository or weights not in ("required", "optional"):
        return None
    from timm.models import get_pretrained_cfg

    return getattr(get_pretrained_cfg(name), "hf_hub_id", None)


def _describe_timm(
    name: str, weights: Weights, image_size: int | None, context: Context
) -> tuple[Architecture, Loader]:
    import timm

    model_name, settings, arguments = _timm_settings(name)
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
        resizing=_torchvision_resizing(
            settings["interpolation"], settings["crop_mode"] != "squash", 1 / settings["crop_pct"]
        ),
    )

    def load() -> nn.Module:
        if isinstance(weights, Path):
            return _load_timm_file(architecture, weights, context)
        return timm.create_model(name, pretrained=True, **arguments)

    return architecture, load


def _torchvision_resizing(interpolation: str, keep_aspect: bool, zoom: float = 1) -> dict[str, Any]:
    resample = Resampling.__members__.get(interpolation.upper(), Resampling.BICUBIC).value
    return {"resample": resample, "keep_aspect": keep_aspect, "zoom": zoom, "round_margin": True}


def _timm_settings(name: str) -> tuple[str, dict[str, Any], dict[str, Any]]:
    """Return the model's name in timm, its pretrained config, and its arguments."""
    import timm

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


def _load_timm_file(architecture: Architecture, path: Path, context: Context) -> nn.Module:
    if path.is_dir():
        path /= "model.safetensors"
    try:  # timm knows its own checkpoints, and how many published ones name their tensors.
        model, missing, unexpected = _create_timm(architecture, file=str(path))
    except Exception:
        if path.suffix == ".npz":  # JAX's format, which only timm reads.
            raise
        found = find_state_dict(path, architecture.build().state_dict(), architecture.name)
        model, missing, unexpected = _create_timm(architecture, state_dict=found)
    # Some ViTs have their last norm after the pooling instead. A norm starts with no gain or bias.
    refuse_missing([name for name in missing if not name.startswith("norm.")])
    if missing:
        context.note(f"{path} has no weights for the last norm of {architecture.name}.")
    refuse_unused(model, unexpected)
    return model


def _create_timm(
    architecture: Architecture, **source: Any
) -> tuple[nn.Module, list[str], list[str]]:
    """Return the model, the tensors that the source lacks, and those that it has too many."""
    import timm

    # With another number of classes than the model's 0, timm lets a head's tensors pass.
    overlay = source | {"num_classes": 1}
    with _watching_loads() as reports:
        model = timm.create_model(
            architecture.name,
            pretrained=True,
            pretrained_cfg_overlay=overlay,
            **architecture.arguments,
        )
    missing, unexpected = reports[-1] if reports else ([], [])
    weights = dict(model.named_parameters())
    refuse_missing([key for key in missing if key in weights and weights[key].unique().numel() > 1])
    # These norms come after the feature map, and so are never run.
    missing = [key for key in missing if not key.startswith(("head.", "fc_norm."))]
    return model, [key for key in missing if "num_batches_tracked" not in key], unexpected


@contextmanager
def _watching_loads() -> Iterator[list[Any]]:
    """Collect what `load_state_dict` reports for new modules. timm would only log it."""
    reports: list[Any] = []

    def watch(parent: nn.Module, name: str, child: nn.Module) -> None:
        hook: Any = nn.Module.register_load_state_dict_post_hook
        hooks.callback(hook(parent, lambda _, report: reports.append(report)).remove)

    with ExitStack() as hooks:
        hooks.enter_context(register_module_module_registration_hook(watch))
        logger = logging.getLogger("timm")
        hooks.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.ERROR)
        yield reports


def _describe_transformers(
    name: str, weights: Weights, image_size: int | None, context: Context
) -> tuple[Architecture, Loader]:
    from transformers import AutoConfig, AutoModel

    if not isinstance(weights, Path) and Path(name).is_dir():
        raise UsageError(f"Give a local model as backbone=OWNER/NAME,weights={name}.")
    # If `weights` is a single file, the config still comes from the hub.
    file = weights if isinstance(weights, Path) and weights.is_file() else None
    source = str(weights) if isinstance(weights, Path) and not file else name
    # SigLIP2's config draws warnings about its text tower's tokens.
    with fetching_description(source), quiet_transformers():
        config = AutoConfig.from_pretrained(source, trust_remote_code=False)
    whole, config = config, getattr(config, "vision_config", config)
    if projected := class_with_projection(config):  # Only the whole model's width is the true one.
        config.projection_dim = getattr(whole, "projection_dim", config.projection_dim)
    processor = _preprocessing(source, context)
    architecture = Architecture(
        library="transformers",
        name=name,
        arguments={key: value for key, value in config.to_dict().items() if key[0] != "_"},
        image_size=image_size or _native_size(processor, config),
        mean=processor["image_mean"],
        std=processor["image_std"],
        embedding=bool(projected),
        resizing=_transformers_resizing(processor),
    )

    def load_as(cls: Any) -> nn.Module:
        if file:
            wanted = replace(architecture, embedding=cls is projected)
            model, report = _load_transformers_file(wanted, file)
        else:
            model, report = from_pretrained(cls, source, config=config, dtype=torch.float32)
        # The pooler is never used, and classification checkpoints have none.
        refuse_missing([key for key in report["missing_keys"] if "pooler" not in key])
        return cast(nn.Module, model)

    def load() -> nn.Module:
        if projected:
            with suppress(ValueError):  # An image tower may be saved without its projection.
                return load_as(projected)
        return load_as(AutoModel)

    return architecture, load


def _load_transformers_file(architecture: Architecture, path: Path) -> tuple[Any, dict[str, Any]]:
    with torch.device("meta"):
        empty: Any = architecture.build()
    model, report = from_pretrained(
        type(empty),
        None,
        config=empty.config,
        state_dict=find_state_dict(path, empty.state_dict(), architecture.name),
        dtype=torch.float32,
        ignore_mismatched_sizes=True,  # Its own error points to a report that is hidden.
    )
    if report["mismatched_keys"]:
        name, found, wanted = min(report["mismatched_keys"])
        raise ValueError(f"{name} has the shape {list(found)}, and should have {list(wanted)}")
    refuse_unused(model, report["unexpected_keys"])
    return model, report


def _preprocessing(source: str, context: Context) -> dict[str, Any]:
    from transformers.image_processing_base import ImageProcessingMixin

    try:
        settings, _ = ImageProcessingMixin.get_image_processor_dict(source)
    except OSError:
        context.warn(f"{source} has no image preprocessor settings, so ImageNet's are used.")
        settings = {}
    return _IMAGENET | {key: value for key, value in settings.items() if value is not None}


def _native_size(processor: dict[str, Any], config: Any) -> int:
    size = processor.get("crop_size") or processor.get("size") or getattr(config, "image_size", 0)
    return _side(size) or _DEFAULT_SIZE


def _side(size: object) -> int:
    if isinstance(size, dict):
        size = size.get("height") or size.get("shortest_edge")
    return size if isinstance(size, int) else 0


def _transformers_resizing(processor: dict[str, Any]) -> dict[str, Any]:
    resizing = {"resample": int(processor.get("resample", Resampling.BICUBIC))}
    size, crop = processor.get("size"), _side(processor.get("crop_size"))
    if not (crop and processor.get("do_center_crop", True)):
        return resizing
    keep_aspect = not (isinstance(size, dict) and size.get("height"))
    return resizing | {"keep_aspect": keep_aspect, "zoom": max(_side(size) / crop, 1)}


def _describe_open_clip(
    name: str, weights: Weights, image_size: int | None
) -> tuple[Architecture, Loader]:
    """Describe the image tower, as of BiomedCLIP. The text tower is neither built nor kept."""
    from huggingface_hub import hf_hub_download

    open_clip = import_open_clip()
    repository = name.removeprefix("open-clip:").removeprefix("hf-hub:")
    if not isinstance(weights, Path) and Path(repository).is_dir():
        raise UsageError(f"Give a local model as backbone=open-clip:NAME,weights={repository}.")
    # If `weights` is a single file, the config still comes from the hub.
    local = isinstance(weights, Path) and weights.is_dir()
    with fetching_description(str(weights) if local else repository):
        path = (
            Path(weights, _OPEN_CLIP_CONFIG)
            if local
            else Path(hf_hub_download(repository, _OPEN_CLIP_CONFIG))
        )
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
            embedding=True,
            resizing=_torchvision_resizing(
                preprocess.get("interpolation", "bicubic"),
                keep_aspect=preprocess.get("resize_mode", "shortest") == "shortest",
            ),
        )

    def load() -> nn.Module:
        download = open_clip.pretrained.download_pretrained_from_hf
        checkpoint = _open_clip_file(weights) if isinstance(weights, Path) else download(repository)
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


def _open_clip_file(path: Path) -> str:
    if not path.is_dir():
        return str(path)
    for name in _OPEN_CLIP_CHECKPOINTS:
        if (path / name).is_file():
            return str(path / name)
    raise FileNotFoundError(f"it has no {' or '.join(_OPEN_CLIP_CHECKPOINTS)}")


def _describe_medimageinsight(
    weights: Weights, image_size: int | None
) -> tuple[Architecture, Loader]:
    config, load = find_medimageinsight(weights)
    architecture = Architecture(
        library="medimageinsight",
        name="MedImageInsight",
        arguments=config.arguments(),
        image_size=image_size or max(config.image_size),
        mean=list(config.mean),
        std=list(config.std),
    )
    return architecture, load
