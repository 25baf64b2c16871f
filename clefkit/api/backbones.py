"""The options of a backbone, and the reading of `backbone=A+B`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal, TypeAlias, TypeVar

from pydantic import Field

from clefkit.api.citations import Citation, cite
from clefkit.api.idle import in_effect
from clefkit.api.limits import TERMS
from clefkit.api.models import AbsolutePath, PretrainedModel, Weights
from clefkit.api.plugin import Plugin
from clefkit.api.runs import FinishedRun, fitted_options
from clefkit.api.training import PrecisionOption
from clefkit.errors import UsageError

Source = TypeVar("Source", bound=str | FinishedRun)

PoolingKind: TypeAlias = Literal["auto", "own", "max", "mean", "gem"]
"""The choices of the option `pooling`, by which a feature map becomes one vector."""
DEFAULT_GEM_POWER = 3.0
GEM = "radenovic2018gem"
"""The key of its citation."""

CHOOSE_THE_BACKBONE = ("backbone", "weights", "image_size")

_FILES_OF_ONE_MODEL = ("config.json", "open_clip_config.json", "model.safetensors")
_CHECKPOINT_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".npz")


class BackboneOptions(Plugin):
    """The options of `clefkit.nn.fetch_encoder`. Inherit them beside a plugin kind.

    With `backbone=A+B`, each backbone has the size, preprocessing and precision that it has alone,
    and a stated `image_size` or `weights` applies to all. Each one's features are L2-normalised,
    then scaled to the same total variance over the training images.

    A checkpoint in `weights` is read with torch's `weights_only`. It is refused if it lacks
    tensors, has layers that the backbone lacks, or holds two different sets, such as a model and
    its moving average. For MedImageInsight, `weights` may be a copy of its repository, its dated
    folder or its weights file.
    """

    precision: PrecisionOption = "auto"
    backbone: str = "efficientnet_b0"
    """A timm or transformers model, such as resnet18 or facebook/dinov2-small; or A+B, frozen."""
    weights: Weights = "required"
    """`required`, `optional` (random if unavailable), `none`, or a path: for A+B, one folder."""
    image_size: Annotated[int, Field(ge=16, le=8_192)] | Literal["auto"] = "auto"
    """Images are resized to a square of this many pixels a side; `auto` is the backbone's size."""
    encoder: FinishedRun | None = None
    """@RUN: take that run's trained backbone, in place of backbone, weights and image_size."""
    embeddings: tuple[AbsolutePath, ...] = Field(default=(), max_length=1_000)
    """.npz files with `ids` and `embeddings`, used in place of the backbone and its pooling."""

    def idle_options(self) -> dict[str, str]:
        idle = super().idle_options()
        if self.embeddings:
            why = "has no effect with embeddings, which replace the backbone and its pooling"
            return idle | dict.fromkeys((*CHOOSE_THE_BACKBONE, "encoder", "pooling"), why)
        why = f"has no effect with encoder={self.encoder}, which brings its own backbone"
        return idle | dict.fromkeys(CHOOSE_THE_BACKBONE if self.encoder else (), why)

    def citations(self) -> list[Citation]:
        # Not every subclass has this option, and each declares it for itself.
        return super().citations() + (cite(GEM) if in_effect(self, "pooling") == "gem" else [])

    def carried_options(self) -> dict[str, Any]:
        for member in self.encoder.members if isinstance(self.encoder, FinishedRun) else ():
            if isinstance(member.plugin, BackboneOptions):
                return fitted_options(member.plugin, CHOOSE_THE_BACKBONE)
        return super().carried_options()

    def stated_backbone(self, **changes: Any) -> list[PretrainedModel]:
        """Return the backbone for `models`, with these fields changed. `embeddings` have none."""
        weights = self.encoder or self.weights
        model = PretrainedModel(name=self.backbone, weights=weights, name_option="backbone")
        return [] if self.embeddings else [replace(model, **changes)]


def each_backbone(model: PretrainedModel) -> list[PretrainedModel]:
    """Return a model for each name in `backbone=A+B`, and any other model as it is."""
    if model.name is None or model.name_option != "backbone":
        return [model]
    parts: list[tuple[str, Any]] = split_backbones(model.name, model.weights)
    return [replace(model, name=name, weights=weights) for name, weights in parts]


def backbone_names(backbone: str, weights: str | Path | FinishedRun) -> list[str]:
    """Return the backbones that the option names: two for `A+B`, and otherwise one.

    A `+` is part of the name in a folder's path, in a hub `@REVISION`, and if `weights` is a run
    or one model's file or folder.
    """
    TERMS.check(backbone.count("+") + 1)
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
