"""Trains, stores and runs the network of a `TorchTagger`."""

import re
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from clefkit.api import (
    Concepts,
    Context,
    Example,
    ImageFile,
    TrainingData,
    brief_cause,
)
from clefkit.nn.batching import map_in_batches
from clefkit.nn.gradient_check import check_gradients
from clefkit.nn.gradients import gradient_maps
from clefkit.nn.image_cache import pixel_loader
from clefkit.nn.images import image_batches
from clefkit.nn.precision import autocast, choose_precision
from clefkit.nn.tagger.network import TaggerModel, build_model
from clefkit.nn.tagger.options import TorchTaggerOptions
from clefkit.nn.tagging.init_model import ConceptAxis, InitModel
from clefkit.nn.tagging.stopping import tune_criterion
from clefkit.nn.tagging.tta import tta_views
from clefkit.nn.training.batches import Batches
from clefkit.nn.training.loop import train
from clefkit.nn.user_network import read_description, read_weights


def find_init(tagger: TorchTaggerOptions, context: Context) -> InitModel | None:
    if tagger.init is None:
        return None
    return InitModel.find(
        tagger.init, tagger, lambda one: isinstance(one, TorchTaggerOptions), context
    )


def fit(tagger: TorchTaggerOptions, data: TrainingData, folder: Path, context: Context) -> None:
    start = find_init(tagger, context)
    model = build_model(tagger, data.concepts, start.folder if start else None)
    check_gradients(tagger.name, model, lambda: model.logits(model.trial_pixels()))
    model.record_statistics(context)
    if start:
        _load_init(tagger, model.network, data.concepts, start, context)
    model.loss = tagger.make_loss(data)

    def batches(examples: Sequence[Example]) -> Batches:
        pixels = pixel_loader(examples, tagger.image_size, context)
        targets = torch.from_numpy(data.targets(examples))
        return Batches(len(examples), lambda at: {"inputs": pixels(at), "targets": targets[at]})

    probabilities = partial(_probabilities, model, choose_precision("model", model, context))
    train(
        model,
        train=batches(data.train),
        tune=tune_criterion(tagger, data.tune, batches(data.tune), probabilities, data),
        options=tagger,
        seed=tagger.seed,
        context=context,
    )
    model.save(folder, concepts=data.concepts)


def score(
    tagger: TorchTaggerOptions, images: Sequence[ImageFile], folder: Path, context: Context
) -> Iterator[NDArray[np.float32]]:
    model = context.load_once(str(folder), partial(_load, tagger, folder))
    dtype = choose_precision("model", model, context)
    views = tta_views(images, tagger.tta, context)
    for pixels in zip(*(image_batches(view, tagger.image_size) for view in views), strict=True):
        per_view = [_probabilities(model, dtype, one) for one in pixels]
        yield from torch.stack(per_view).mean(0).numpy()


def concept_maps(
    tagger: TorchTaggerOptions,
    image: ImageFile,
    columns: Sequence[int],
    folder: Path,
    context: Context,
) -> NDArray[np.float32] | None:
    model = context.load_once(str(folder), partial(_load, tagger, folder))
    [pixels] = image_batches([image], tagger.image_size)
    try:
        return gradient_maps(
            model.network,
            pixels.to(model.mean.device),
            lambda batch: model.logits(batch)[:, list(columns)],
        )
    except RuntimeError as error:  # Training needs no gradient for the pixels, so may have worked.
        context.warn(
            f"The network of '{tagger.name}' gives no gradients for its pixels, so its heat maps "
            f"come from occlusion. torch says: {brief_cause(error)}."
        )
        return None


@torch.no_grad()
def _probabilities(model: TaggerModel, dtype: torch.dtype, pixels: Tensor) -> Tensor:
    def work(rows: Sequence[int]) -> list[Tensor]:
        with autocast(dtype):
            logits = model.logits(pixels[rows[0] : rows[-1] + 1].to(model.mean.device))
        return list(logits.sigmoid().cpu())

    return torch.stack(list(map_in_batches(work, range(len(pixels)), len(pixels), grow=False)))


def _load(tagger: TorchTaggerOptions, folder: Path) -> TaggerModel:
    concepts = tuple(read_description(folder)["concepts"])
    with torch.random.fork_rng(devices=[]):
        model = build_model(tagger, concepts, folder)
    model.load_weights(folder)
    return model


def _load_init(
    tagger: TorchTaggerOptions,
    network: nn.Module,
    concepts: Concepts,
    start: InitModel,
    context: Context,
) -> None:
    stored = read_weights(start.folder)
    axes: dict[str, ConceptAxis] = {}
    if start.concepts != concepts:
        # What belongs to the concepts is what changes in a network with one more.
        tensors = network.state_dict()
        wider = build_model(tagger, (*concepts, concepts[0]), start.folder).network.state_dict()
        for name in tensors.keys() & wider.keys() & stored.keys():
            sizes = list(zip(tensors[name].shape, wider[name].shape, strict=True))
            grown = [axis for axis, (size, wider_size) in enumerate(sizes) if size != wider_size]
            if [sizes[axis] for axis in grown] == [(len(concepts), len(concepts) + 1)]:
                axes[name] = grown[0], concepts, start.concepts
            elif grown:
                del stored[name]
        # Nor can a list with a module for each concept be matched.
        lists = tuple(
            re.split(rf"\b{len(concepts)}\b", name)[0] for name in wider.keys() - tensors.keys()
        )
        stored = {name: tensor for name, tensor in stored.items() if not name.startswith(lists)}
    start.load_into(network, stored, axes, context)
