"""Reads `backbone=A+B`: the name of each backbone, and where its local weights are."""

from pathlib import Path
from typing import TypeVar

from clefkit.api.runs import FinishedRun
from clefkit.errors import UsageError

Source = TypeVar("Source", bound=str | FinishedRun)

_FILES_OF_ONE_MODEL = ("config.json", "open_clip_config.json", "model.safetensors")
_CHECKPOINT_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".npz")


def backbone_names(backbone: str, weights: str | Path | FinishedRun) -> list[str]:
    """Return the backbones that the option names: two for `A+B`, and otherwise one.

    A `+` is part of the name in a folder's path, in a hub `@REVISION`, and if `weights` is a run
    or one model's file or folder.
    """
    if isinstance(weights, FinishedRun) or "+" not in backbone or _is_folder(backbone):
        return [backbone]
    if isinstance(weights, Path) and not _holds_several(weights):
        return [backbone]
    names, at, revision = backbone.partition("@")
    *others, last = names.split("+")
    return [name.strip() for name in (*others, last + at + revision)] if others else [backbone]


def split_backbones(backbone: str, weights: Source | Path) -> list[tuple[str, Source | Path]]:
    """Return each backbone's name and weights. Refuse a list that cannot be loaded."""
    names = backbone_names(backbone, weights)
    if len(names) == 1:
        is_list = "+" in backbone.partition("@")[0] and not _is_folder(backbone)
        if is_list and isinstance(weights, Path) and weights.is_file():
            raise UsageError(
                f"backbone={backbone} names several backbones, and {weights} holds only one. "
                "Give a folder with each one's weights under its name."
            )
        return [(backbone, weights)]
    if not all(names):
        raise UsageError(f"backbone={backbone} has an empty name. Write backbone=A+B.")
    plain = [name.removeprefix("timm/") for name in names]
    if twice := [name for name in plain if plain.count(name) > 1]:
        raise UsageError(f"backbone={backbone} names {twice[0]} twice. Name each backbone once.")
    if isinstance(weights, Path):
        return [(name, _weights_in(weights, name)) for name in names]
    return [(name, weights) for name in names]


def _is_folder(backbone: str) -> bool:
    return Path(backbone.removeprefix("open-clip:")).is_dir()


def _holds_several(weights: Path) -> bool:
    return weights.is_dir() and not any((weights / file).exists() for file in _FILES_OF_ONE_MODEL)


def _weights_in(folder: Path, name: str) -> Path:
    stem = name.rpartition(":")[2].removeprefix("timm/")
    for suffix in ("", *_CHECKPOINT_SUFFIXES):
        if (path := folder / f"{stem}{suffix}").exists():
            return path
    raise UsageError(
        f"{folder} has no weights for {name}, one of several backbones. Put its folder at "
        f"{folder / stem}, or its checkpoint there with a suffix such as .safetensors or .pth."
    )
