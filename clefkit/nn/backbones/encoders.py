"""Where a plugin's image encoder comes from, and where its fitted model keeps it."""

import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path

from torch import nn

from clefkit.api import BackboneOptions, Context, EmbeddingOptions, TrainingOptions, UsageError
from clefkit.distributed.torchrun import process_count
from clefkit.nn.backbones.backbone import Backbone
from clefkit.nn.backbones.embeddings import fetch_embeddings, holds_embeddings
from clefkit.nn.backbones.pretrained import fetch_backbone
from clefkit.nn.training.batches import check_batch_norm, suits_batch_norm
from clefkit.store.files import link_or_copy


def fetch_encoder(options: BackboneOptions, context: Context, *, to_train: bool = False) -> Path:
    """Return a folder for `Backbone.load`: a finished run's backbone, or a pretrained one.

    With `to_train`, a `batch_size` too small for its BatchNorm layers is refused before a download.
    With the option `embeddings`, the folder serves only `frozen_features` and `keep_encoder`.
    """
    if isinstance(options, EmbeddingOptions) and options.embeddings:
        return fetch_embeddings(options.embeddings, context)
    batch_size = options.batch_size if to_train and isinstance(options, TrainingOptions) else None
    if batch_size is None or suits_batch_norm(batch_size, process_count()):
        return _find_encoder(options, context, None)
    check = partial(check_batch_norm, batch_size=batch_size, processes=process_count())
    folder = _find_encoder(options, context, check)
    check(Backbone.load(folder))  # It may have come from the cache, or from a run.
    return folder


def _find_encoder(
    options: BackboneOptions, context: Context, check: Callable[[nn.Module], None] | None
) -> Path:
    if (run := options.encoder) is None:
        size = None if options.image_size == "auto" else options.image_size
        return fetch_backbone(options.backbone, options.weights, size, context, check)
    kept = (kept_encoder(member.folder) for member in run.members)
    found = [folder for folder in kept if folder.is_dir() and not holds_embeddings(folder)]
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
    shutil.copytree(source, target, copy_function=link_or_copy)
