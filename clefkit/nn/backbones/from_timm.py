"""Backbones from timm."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import timm
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from clefkit.api import Context, UsageError, Weights
from clefkit.errors import did_you_mean
from clefkit.nn.backbones.backbone import Architecture, Loader
from clefkit.nn.backbones.state_dicts import find_state_dict, refuse_unused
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
            return _load_file(architecture, weights, context)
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


def _load_file(architecture: Architecture, path: Path, context: Context) -> nn.Module:
    if path.is_dir():
        path /= "model.safetensors"
    try:  # timm knows its own checkpoints, and how many published ones name their tensors.
        model, missing, unexpected = _create(architecture, file=str(path))
    except Exception:
        if path.suffix == ".npz":  # JAX's format, which only timm reads.
            raise
        found = find_state_dict(path, architecture.build().state_dict())
        model, missing, unexpected = _create(architecture, state_dict=found)
    # Some ViTs have their last norm after the pooling instead. A norm starts with no gain or bias.
    refuse_missing([name for name in missing if not name.startswith("norm.")])
    if missing:
        context.note(f"{path} has no weights for the last norm of {architecture.name}.")
    refuse_unused(model, unexpected)
    return model


def _create(architecture: Architecture, **source: Any) -> tuple[nn.Module, list[str], list[str]]:
    """Return the model, the tensors that the source lacks, and those that it has too many."""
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
