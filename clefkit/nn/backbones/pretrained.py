"""Finds a backbone's library from its name, and caches the backbone with its starting weights."""

from collections.abc import Callable
from pathlib import Path

import torch

from clefkit.api import ClefkitError, Context, UnavailableError, Weights
from clefkit.nn.backbones.backbone import Architecture, Backbone, Loader
from clefkit.nn.weights import pretrained_or_none


def fetch_backbone(
    name: str,
    weights: Weights,
    image_size: int | None,
    context: Context,
    check: Callable[[torch.nn.Module], None] | None = None,
) -> Path:
    """Return a shared folder for `Backbone.load`.

    `name` is a timm model, `hf-hub:OWNER/NAME` in timm's format, a transformers `OWNER/NAME`, or
    `open-clip:OWNER/NAME`. With no `image_size`, the backbone's own is used. `check` gets the
    model with random weights, before any are downloaded.
    """
    name = name.removeprefix("timm/")

    def fetch(folder: Path, step: Context) -> None:
        architecture, load_pretrained = _describe(name, weights, image_size, step)
        with torch.random.fork_rng(devices=[]):
            if check:
                check(architecture.build())
            torch.manual_seed(0)
            hub = _repository(name, weights)
            model = pretrained_or_none(name, weights, load_pretrained, step, repository=hub)
            model = model or architecture.build()
        backbone = Backbone(architecture, model)
        try:
            backbone.probe()
        except (RuntimeError, AssertionError, ValueError, TypeError, AttributeError) as error:
            raise ClefkitError(
                f"The backbone '{name}' cannot encode images of {backbone.image_size} px: {error}"
            ) from error
        backbone.save(folder)

    key = {"name": name, "weights": weights, "image_size": image_size}
    return context.shared("backbone", key, fetch)


def _repository(name: str, weights: Weights) -> str | None:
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


def _describe(
    name: str, weights: Weights, image_size: int | None, step: Context
) -> tuple[Architecture, Loader]:
    # Each library takes seconds to import.
    if name.startswith("open-clip:"):
        from clefkit.nn.backbones.from_open_clip import describe
    elif "/" not in name or name.startswith("hf-hub:"):
        from clefkit.nn.backbones.from_timm import describe
    else:
        from clefkit.nn.backbones.from_transformers import describe
    try:
        return describe(name, weights, image_size, step)
    except UnavailableError as error:
        if name.startswith("open-clip:") or "clip" not in name.lower():
            raise
        hint = f"If it is in open_clip's format, write open-clip:{name.removeprefix('hf-hub:')}."
        raise UnavailableError(f"{error} {hint}") from error
