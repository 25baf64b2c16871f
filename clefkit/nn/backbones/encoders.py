"""Where a plugin's image encoder comes from, and where its fitted model keeps it."""

import shutil
from pathlib import Path

from clefkit.api import BackboneOptions, Context, UsageError
from clefkit.nn.backbones.backbone import Backbone
from clefkit.nn.backbones.pretrained import fetch_backbone


def fetch_encoder(options: BackboneOptions, context: Context) -> Path:
    """Return a folder for `Backbone.load`: a finished run's backbone, or a pretrained one."""
    if (run := options.encoder) is None:
        size = None if options.image_size == "auto" else options.image_size
        return fetch_backbone(options.backbone, options.weights, size, context)
    found = [path for member in run.members if (path := kept_encoder(member.folder)).is_dir()]
    if not found:
        raise UsageError(f"encoder={run} cannot be used: no member of that run has a backbone.")
    if len(found) > 1:
        context.warn(f"encoder={run} has {len(found)} backbones, and its first member's is used.")
    context.record(weights=str(run))
    return found[0]


def keep_encoder(encoder: Backbone | Path, folder: Path) -> None:
    """Store a backbone, or a backbone's folder, in a model's folder, for `encoder=@RUN` to find."""
    if isinstance(encoder, Backbone):
        encoder.save(kept_encoder(folder))
    else:
        link_folder(encoder, kept_encoder(folder))


def kept_encoder(folder: Path) -> Path:
    """Return the folder, for `Backbone.load`, in which `keep_encoder` stores the backbone."""
    return folder / "backbone"


def link_folder(source: Path, target: Path) -> None:
    """Copy a folder as hard links where the disk allows. Do not edit either copy afterwards."""
    shutil.copytree(source, target, copy_function=_link_or_copy)


def _link_or_copy(source: str, target: str) -> None:
    try:
        Path(target).hardlink_to(source)
    except OSError:
        shutil.copyfile(source, target)
